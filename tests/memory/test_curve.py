import pytest

from hpo_batch.memory.allocator import peak_live
from hpo_batch.memory.curve import Curve
from hpo_batch.records import Breakdown
from hpo_batch.store import curve_format
from hpo_batch.units import MIB


def two_peaks(size):
    """A large fixed block is freed before the activations come, so small sizes hide the slope."""
    return [1000, 50_000, ~1, 100 * size, 4 * size * size, ~3, ~2]


def fit(step, sizes, caching=False):
    return Curve.fit({size: step(size) for size in sizes}, caching=caching, resident=Breakdown(weights=1000))


def test_each_allocation_is_fitted_so_a_peak_that_moves_is_followed():
    curve = fit(two_peaks, (2, 3, 4))
    assert [curve.live_bytes(size) for size in (1, 50, 5000)] == [
        peak_live(two_peaks(n)) for n in (1, 50, 5000)
    ]
    assert curve.largest(peak_live(two_peaks(700)), 65536) == 700
    assert curve.largest(10, 65536) == 0


def test_a_fourth_size_finds_a_cube_and_invents_none():
    def triplets(size):
        return [*two_peaks(size), size**3]

    curve = curve_format.from_json(curve_format.to_json(fit(triplets, (2, 3, 20, 100))))
    assert curve.live_bytes(700) == peak_live(triplets(700))
    assert fit(two_peaks, (2, 3, 20, 100)) == fit(two_peaks, (2, 3, 100))


def test_a_trace_of_another_order_bends_the_curve():
    def chunked(size):
        return [1000, *(event for i in range(-(-size // 64)) for event in (100 * min(size, 64), ~(i + 1)))]

    assert fit(chunked, (2, 3, 640)).live_bytes(640) == 7400


def test_a_caching_allocator_fits_where_its_roomy_peak_would_not():
    curve = fit(lambda size: [size * MIB, ~0, 2 * size * MIB], (2, 3), caching=True)
    assert curve.bytes_at(100) == 300 * MIB
    assert curve.bytes_at(100, 250 * MIB) == 200 * MIB
    assert curve.largest(250 * MIB, 1000) == 125


def test_it_survives_storage():
    curve = fit(two_peaks, (2, 3, 40))
    assert curve_format.from_json(curve_format.to_json(curve)) == curve


@pytest.mark.parametrize(
    "damage",
    [('"format":1', '"format":2'), ("-4,-3", "-4,-4"), ("-4,-3", "-4,-9"), ("{", "["), ("weights", "w")],
)
def test_a_damaged_curve_is_refused(damage):
    with pytest.raises(ValueError, match="not a memory curve"):
        curve_format.from_json(curve_format.to_json(fit(two_peaks, (2, 3))).replace(*damage))
