"""The rules are those of PyTorch's source. tests/device/test_recordings.py holds the model to real cards."""

import random
from itertools import pairwise

import pytest

from hpo_batch.memory.allocator import Allocator, peak_live, replay
from hpo_batch.units import KIB, MIB


def peak_reserved(*arguments, **options):
    allocator = replay(*arguments, **options)
    return allocator and allocator.peak_reserved


@pytest.mark.parametrize(
    ("size", "segment_mib"),
    [(0, 0), (1, 2), (MIB, 2), (MIB + 1, 20), (10 * MIB - 512, 20), (10 * MIB - 511, 10), (10 * MIB + 1, 12)],
)
def test_the_segment_that_one_request_gets(size, segment_mib):
    assert peak_reserved([size, ~0]) == segment_mib * MIB


@pytest.mark.parametrize(
    ("events", "peak_mib"),
    [
        pytest.param([1] * 4096, 2, id="small requests take 512 B"),
        pytest.param([1] * 4097, 4, id="and no less"),
        pytest.param([20 * MIB, ~0, KIB], 22, id="the pools lend each other nothing"),
        pytest.param([30 * MIB, ~0, 28 * MIB, 2 * MIB], 30, id="a large block is split"),
        pytest.param([30 * MIB, ~0, 10 * MIB, 10 * MIB, 10 * MIB, ~1, ~3, ~2, 30 * MIB], 30, id="and merges"),
        pytest.param([12 * MIB, 12 * MIB, ~0, ~1, 24 * MIB], 48, id="segments never merge"),
        pytest.param([40 * MIB, 12 * MIB, ~0, ~1, 11 * MIB, 40 * MIB], 52, id="the smallest block that fits"),
    ],
)
def test_reuse(events, peak_mib):
    assert peak_reserved(events) == peak_mib * MIB


def test_a_large_block_is_not_split_for_a_rest_of_one_mebibyte():
    assert replay([11 * MIB]).allocated == 12 * MIB
    assert replay([11 * MIB - 512]).allocated == 11 * MIB - 512


def test_at_the_cap_free_segments_are_released_and_the_request_is_tried_again():
    events = [30 * MIB, ~0, 40 * MIB]
    assert [peak_reserved(events, cap * MIB) for cap in (70, 69, 40, 39)] == [
        70 * MIB,
        40 * MIB,
        40 * MIB,
        None,
    ]


def test_a_refused_workspace_empties_the_cache_and_ends_nothing():
    events = [30 * MIB, 12 * MIB, ~1, 40 * MIB, ~2, 2 * MIB]
    assert peak_reserved(events, 60 * MIB) is None
    assert peak_reserved(events, 60 * MIB, optional={2}) == 50 * MIB


def test_one_live_block_keeps_its_whole_segment():
    events = [30 * MIB, ~0, 2 * MIB, 40 * MIB]
    assert peak_live(events) == 42 * MIB
    assert peak_reserved(events, 69 * MIB) is None


@pytest.mark.parametrize("seed", range(5))
def test_live_blocks_never_overlap_and_all_is_given_back(seed):
    chance, allocator, live = random.Random(seed), Allocator(), {}
    for number in range(600):
        if live and chance.random() < 0.45:
            allocator.run([~chance.choice(list(live))], live)
        else:
            size = int(2 ** chance.uniform(0, 26))
            allocator.run([size], live, number)
            assert live[number][1] >= size
        spans = sorted((address, address + size) for address, size in live.values())
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))
        assert sum(size for _, size in live.values()) == allocator.allocated <= allocator.reserved
    allocator.run([~number for number in live], live)
    allocator.empty_cache()
    assert allocator.reserved == 0
