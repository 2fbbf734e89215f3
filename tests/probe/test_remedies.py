"""Several remedies, and checkpointing among them, against simulated devices."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpo_batch.probe.request import Request
from hpo_batch.records import Comparison
from tests.probe.simulated import ALLOWED, Device
from tests.probe.test_next_action import seeded

COUPLED = Comparison(difference="7.49 became 4.63")


def request(size, *remedies):
    return Request(sizes=range(1, size + 1) if "shrink" in remedies else [size], remedies=remedies)


@seeded
@given(st.integers(2, 48), st.integers(1001, 40_000), st.booleans())
def test_it_checkpoints_no_more_blocks_than_the_batch_needs(blocks, size, is_gpu):
    device = Device(0, 10**6, is_gpu=is_gpu, blocks=blocks)
    decision = device.ask(request(size, "checkpoint"))

    def fewest(share):
        return blocks - math.floor(share * ALLOWED / (size * 10**6) * blocks)

    if decision.candidate is None:
        assert fewest(0.95) == blocks and f"all {blocks} of its blocks is not enough" in decision.message
        return
    assert decision.outcome == "checkpointed" and device.ran[-1] == (decision.candidate, True)
    assert fewest(1) <= decision.checkpointed_blocks <= fewest(0.95)
    assert sum(candidate.checkpointed_blocks > 0 for candidate, _ in device.ran) == 1
    again = device.ask(request(size, "checkpoint"))
    assert (again.candidate, again.limit.attempts) == (decision.candidate, ())


@seeded
@given(
    st.lists(st.sampled_from(["shrink", "split", "checkpoint"]), min_size=1, unique=True),
    st.integers(1, 3000),
    st.integers(10**5, 3 * 10**9),
    st.floats(0.5, 3),
    st.booleans(),
    st.booleans(),
)
def test_whatever_is_granted_has_passed_as_it_will_train(remedies, size, slope, error, is_gpu, validates):
    eval_need = (lambda n: 10**6 + slope // 3 * n) if validates else None
    device = Device(10**6, slope, lambda n: 10**6 + slope * error * n, is_gpu, eval_need, blocks=12)
    decision = device.ask(request(size, *remedies))
    if candidate := decision.candidate:
        share = device.share_kept(candidate.checkpointed_blocks)
        assert slope * error * candidate.forward_size * share < ALLOWED
        assert candidate.batch_size == size or "shrink" in remedies
        assert not candidate.micro_batch_size or "split" in remedies
        assert not candidate.checkpointed_blocks or "checkpoint" in remedies
    assert slope * error * decision.limit.max_batch < ALLOWED


@pytest.mark.parametrize(
    ("remedies", "size", "comparison", "outcome"),
    [
        (("split", "checkpoint", "shrink"), 500, COUPLED, "fits"),
        (("split", "checkpoint", "shrink"), 2000, Comparison(), "split"),
        (("split", "checkpoint", "shrink"), 2000, COUPLED, "checkpointed"),
        (("split", "checkpoint", "shrink"), 20_000, COUPLED, "shrunk"),
        (("checkpoint", "split"), 2000, Comparison(), "checkpointed"),
        (("split", "checkpoint", "inexact_split"), 20_000, COUPLED, "split"),
        (("split", "checkpoint"), 20_000, COUPLED, "too_big"),
    ],
)
def test_remedies_are_tried_in_order(remedies, size, comparison, outcome):
    decision = Device(0, 10**6, blocks=8, comparison=comparison).ask(request(size, *remedies))
    assert (decision.outcome, decision.checkpointed_blocks > 0) == (outcome, outcome == "checkpointed")
    if outcome == "too_big":
        assert "7.49 became 4.63" in decision.message and "all 8 of its blocks" in decision.message


@pytest.mark.parametrize(("other", "batch_size"), [("split", 64), ("shrink", 3)])
def test_where_one_sample_does_not_fit_checkpointing_joins_another_remedy(other, batch_size):
    decision = Device(0, 2 * ALLOWED + 10**8, blocks=8).ask(request(64, other, "checkpoint"))
    assert decision.candidate.batch_size == batch_size and decision.micro_batch_size in (2, 3)
    assert (decision.limit.max_batch, decision.checkpointed_blocks) == (0, 8)
    assert "with 8 of its 8 blocks checkpointed" in decision.message


def test_a_checkpointed_pass_never_speaks_for_a_plain_one():
    device = Device(0, 10**6, blocks=8)
    assert device.ask(request(2000, "checkpoint")).outcome == "checkpointed"
    assert device.ask(request(2000)).outcome == "too_big"
    assert device.ask(Request()).limit.max_batch <= 1000


@pytest.mark.parametrize(
    ("size", "blocks", "is_named"), [(2000, 8, True), (9000, 8, False), (2000, 0, False)]
)
def test_a_refusal_names_it_where_it_would_have_done(size, blocks, is_named):
    device = Device(0, 10**6, blocks=blocks)
    assert ('too_big="checkpoint"' in device.ask(request(size)).message) == is_named
    assert not any(candidate.checkpointed_blocks for candidate, _ in device.ran)
