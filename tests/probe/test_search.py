"""The search alone, against devices whose true need the curve does not know."""

from hypothesis import given, settings
from hypothesis import strategies as st

from hpo_batch.memory.curve import Curve
from hpo_batch.probe.search import Lost, Search
from hpo_batch.records import Breakdown, Observation

ALLOWED = 10**9
seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def search(curve, known, attempt, **settings):
    seen, attempts = list(known), 0
    while size := Search(curve, seen, **settings).next_size(attempts):
        seen.append(attempt(size))
        attempts += 1
    return Search(curve, seen, **settings).result()


def line(fixed, slope, caching=False):
    traces = {size: [fixed, slope * size] for size in (2, 3)}
    return Curve.fit(traces, caching=caching, resident=Breakdown(weights=fixed))


def seen(size, outcome, peak, tensors, allowed=ALLOWED):
    return Observation(
        mode="train",
        variant="",
        batch_size=size,
        digest="",
        exact=True,
        outcome=outcome,
        allowed_bytes=allowed,
        peak_bytes=peak,
        tensor_bytes=tensors,
    )


class Device:
    """Measures up to `stops_at` times the budget, as the CPU does; at 1 it only throws, as a GPU does."""

    def __init__(self, need, stops_at=1.25, kernel_limit=10**9):
        self.need, self.stops_at, self.kernel_limit, self.log = need, stops_at, kernel_limit, []

    def __call__(self, size):
        assert size not in [observation.batch_size for observation in self.log]
        need = int(self.need(size))
        if size > self.kernel_limit:
            self.log.append(seen(size, "kernel", 0, 0))
        elif need > ALLOWED * self.stops_at:
            self.log.append(seen(size, "oom", int(ALLOWED * self.stops_at), 0))
        else:
            self.log.append(seen(size, "fits" if need <= ALLOWED else "oom", need, need))
        return self.log[-1]


fixed_bytes = st.integers(10**5, 6 * 10**8)
slopes = st.integers(2 * 10**4, 10**7)


@seeded
@given(
    fixed_bytes,
    slopes,
    st.floats(0.1, 10),
    st.floats(0, 1e-3),
    st.sampled_from([1, 1.25]),
    st.integers(1, 65536),
)
def test_a_wrong_curve_costs_attempts_and_never_safety(fixed, slope, error, curvature, stops_at, up_to):
    def need(size):
        return fixed + slope * error * size * (1 + curvature * size)

    curve, device = line(fixed, slope), Device(need, stops_at)
    result = search(curve, [], device, allowed_bytes=ALLOWED, up_to=up_to)
    assert all(1 <= observation.batch_size <= up_to for observation in device.log)
    assert result.max_batch in [o.batch_size for o in device.log if o.outcome == "fits"]
    assert need(min(int(result.max_batch / 0.88) + 1, up_to)) > ALLOWED or result.max_batch >= 0.88 * up_to
    assert (result.bound == "ceiling") == (need(up_to) <= ALLOWED)
    assert len(device.log) <= (12 if curvature else 8)  # a tenfold error that is also quadratic takes more

    again = Device(need, stops_at)
    assert search(curve, device.log, again, allowed_bytes=ALLOWED, up_to=up_to).max_batch == result.max_batch
    assert again.log == []


@seeded
@given(fixed_bytes, slopes)
def test_a_right_curve_takes_one_attempt(fixed, slope):
    device = Device(lambda size: fixed + slope * size)
    result = search(line(fixed, slope), [], device, allowed_bytes=ALLOWED, up_to=65536)
    assert len(device.log) == 1
    assert result.peak_bytes >= 0.97 * ALLOWED


@seeded
@given(st.integers(2, 5000))
def test_a_kernel_limit_is_found_exactly(limit):
    device = Device(lambda size: 1000 * size, kernel_limit=limit)
    result = search(line(0, 1000), [], device, allowed_bytes=ALLOWED, up_to=65536)
    assert (result.max_batch, result.bound) == (limit, "kernel")


@seeded
@given(st.randoms(use_true_random=False), st.integers(1, 3000))
def test_it_ends_below_every_failure_on_a_device_that_follows_no_rule(random, up_to):
    device = Device(lambda size: random.uniform(0.1, 1.5) * ALLOWED)
    result = search(line(10**6, 10**5), [], device, allowed_bytes=ALLOWED, up_to=up_to)
    assert all(o.batch_size > result.max_batch for o in device.log if o.outcome == "oom")
    assert result.max_batch in [0, *(o.batch_size for o in device.log if o.outcome == "fits")]


def test_only_resident_bytes_rule_a_size_out_unmeasured():
    device = Device(lambda size: 2 * ALLOWED)
    assert search(line(2 * ALLOWED, 1), [], device, allowed_bytes=ALLOWED, up_to=9).max_batch == 0
    assert device.log == []
    device = Device(lambda size: 1000 * size)
    assert search(line(1, 2 * ALLOWED), [], device, allowed_bytes=ALLOWED, up_to=9).max_batch == 9


def test_a_late_oom_lowers_the_answer_by_a_real_share_with_no_attempt():
    known = [seen(1000, "fits", ALLOWED, ALLOWED), seen(1000, "late_oom", ALLOWED, 0)]
    device = Device(lambda size: 10**6 * size)
    assert search(line(0, 10**6), known, device, allowed_bytes=ALLOWED, up_to=5000).max_batch == 800
    assert device.log == []


def test_a_peak_from_a_roomier_gpu_is_neither_a_pass_nor_a_failure():
    known = [seen(900, "fits", 2 * ALLOWED, 9 * 10**8, allowed=4 * ALLOWED)]
    device = Device(lambda size: 10**6 * size)
    assert (
        search(line(0, 10**6, caching=True), known, device, allowed_bytes=ALLOWED, up_to=900).max_batch == 900
    )
    assert len(device.log) == 1


def test_lost_workers_end_the_search_soon():
    lost = []

    def attempt(size):
        if size <= 37:
            return seen(size, "fits", 1000 * size, 1000 * size)
        lost.append(size)
        return Lost(**vars(seen(size, "kernel", 0, 0)))

    result = search(line(0, 1000), [], attempt, allowed_bytes=ALLOWED, up_to=65536)
    assert 2 <= result.max_batch <= 37
    assert (result.bound, len(lost)) == ("kernel", 4)
