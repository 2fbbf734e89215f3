"""`next_action` and `decide`, against simulated devices whose true need their traces do not show."""

import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpo_batch.errors import InvalidWorkload, WorkerLost, WorkloadError
from hpo_batch.probe.request import Request
from hpo_batch.records import Comparison, Failure
from tests.probe.simulated import ALLOWED, Device

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
weights = st.integers(10**5, 6 * 10**8)
slopes = st.integers(2 * 10**4, 10**7)
randoms = st.randoms(use_true_random=False)
requests = st.one_of(
    st.integers(1, 5000).map(lambda size: Request(up_to=size)),
    st.integers(1, 5000).map(lambda size: Request(sizes=range(1, size + 1))),
    st.integers(1, 5000).map(lambda size: Request(sizes=[size], remedies=("split",))),
    st.sets(st.integers(1, 5000), min_size=1, max_size=4).map(lambda sizes: Request(sizes=sorted(sizes))),
)


def test_they_need_no_torch():
    code = "import sys, tests.probe.simulated; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@seeded
@given(weights, slopes, st.floats(0.1, 10), st.floats(0, 1e-3), st.booleans(), st.integers(1, 65536))
def test_a_wrong_curve_costs_attempts_and_never_safety(weights, slope, error, curvature, is_gpu, up_to):
    def need(size):
        return weights + slope * error * size * (1 + curvature * size)

    device = Device(weights, slope, need, is_gpu)
    limit = device.ask(Request(up_to=up_to)).limit
    assert all(1 <= size <= up_to for size in limit.attempts)
    assert (limit.max_batch, True) in [(candidate.batch_size, passed) for candidate, passed in device.ran]
    assert need(min(int(limit.max_batch / 0.88) + 1, up_to)) > ALLOWED or limit.max_batch >= 0.88 * up_to
    assert len(limit.attempts) <= (
        12 if curvature else 8
    )  # a tenfold error that is also quadratic takes more
    again = device.ask(Request(up_to=up_to)).limit
    assert (again.max_batch, again.attempts) == (limit.max_batch, ())


@seeded
@given(weights, slopes, st.booleans())
def test_a_right_curve_takes_one_attempt(weights, slope, is_gpu):
    limit = Device(weights, slope, is_gpu=is_gpu).ask(Request()).limit
    assert len(limit.attempts) == 1
    assert limit.peak_bytes >= (0.93 if is_gpu else 0.97) * ALLOWED


@seeded
@given(st.integers(2, 5000))
def test_a_kernel_limit_is_found_exactly(most):
    device = Device(0, 1000, failure=lambda size: Failure.OTHER if size > most else None)
    limit = device.ask(Request()).limit
    assert (limit.max_batch, limit.bound) == (most, "kernel")


@settings(seeded, max_examples=300)
@given(randoms, requests, st.booleans(), st.booleans(), st.sampled_from([0, 0.05, 0.3]))
def test_on_a_device_that_follows_no_rule_it_ends_with_a_size_that_ran(
    random, request, is_gpu, validates, rate
):
    def need(size):
        return random.uniform(0.1, 1.4) * ALLOWED

    def failure(size):
        kinds = [Failure.OTHER, Failure.AMBIGUOUS, Failure.WORKER_LOST, Failure.TIMED_OUT, Failure.OS_ERROR]
        return random.choice(kinds) if random.random() < rate else None

    device = Device(10**6, 10**6, need, is_gpu, need if validates else None, failure)
    try:
        decision = device.ask(request)
    except WorkloadError:
        assert rate, "only a failure may raise"
        return
    assert (decision.candidate is None) == (decision.outcome == "too_big")
    if chosen := decision.candidate:
        passes = [candidate for candidate, passed in device.ran if passed]
        assert not request.sizes or chosen.batch_size in request.sizes
        assert not chosen.eval_batch_size or any(
            ran.eval_batch_size >= chosen.eval_batch_size for ran in passes
        )
        trained = [candidate for candidate, passed in device.ran if passed or candidate.eval_batch_size]
        assert any(ran.task == chosen.task and ran.forward_size >= chosen.forward_size for ran in trained)
        assert decision.peak_bytes <= ALLOWED
    assert all(
        row.message != "RuntimeError: simulated" or row.batch_size > 2 for row in device.stored.observations
    )


@seeded
@given(weights, slopes, requests, st.booleans(), st.floats(0.5, 20))
def test_what_is_chosen_fits_with_its_validation_and_is_then_a_hit(
    weights, slope, request, is_gpu, eval_error
):
    device = Device(weights, slope, None, is_gpu, lambda size: weights + eval_error * slope / 3 * size)
    first, again = device.ask(request), device.ask(request)
    if chosen := first.candidate:
        assert device.true_need(chosen.forward_size) <= ALLOWED
        assert 0 < device.eval_need(chosen.eval_batch_size) <= ALLOWED
    else:
        assert device.true_need(request.sizes[0]) > 0.9 * ALLOWED
    assert (again.candidate, again.limit.attempts) == (first.candidate, ())


def test_on_a_gpu_one_attempt_confirms_training_and_validation():
    device = Device(10**8, 10**6, None, True, lambda size: 10**8 + size * 10**6 // 3)
    limit = device.ask(Request()).limit
    assert len(limit.attempts) == 1 and limit.eval_batch == limit.max_batch > 800


def test_only_resident_bytes_rule_a_size_out_unmeasured():
    limit = Device(2 * ALLOWED, 1).ask(Request(up_to=9)).limit
    assert (limit.max_batch, limit.attempts) == (0, ())
    assert Device(1, 2 * ALLOWED, lambda size: 1000 * size).ask(Request(up_to=9)).limit.max_batch == 9


def test_a_late_oom_lowers_the_answer_by_a_real_share_with_no_attempt():
    device = Device(0, 10**6)
    late_oom = device.ask(Request(sizes=[1000])).late_oom
    device.stored = replace(device.stored, observations=(*device.stored.observations, late_oom))
    limit = device.ask(Request()).limit
    assert (limit.max_batch, limit.attempts) == (800, ())


def test_a_peak_from_a_larger_budget_is_neither_a_pass_nor_a_failure():
    device = Device(0, 10**6, is_gpu=True)
    device.ask(Request(sizes=[900]), 4 * ALLOWED)
    device.stored = replace(
        device.stored, observations=(replace(*device.stored.observations, peak_bytes=2 * ALLOWED),)
    )
    decision = device.ask(Request(sizes=[900]))
    assert (decision.outcome, decision.limit.attempts) == ("fits", (900,))


def test_lost_workers_end_the_search_soon_and_leave_no_fact():
    device = Device(0, 1000, failure=lambda size: Failure.WORKER_LOST if size > 37 else None)
    decision = device.ask(Request())
    assert 2 <= decision.limit.max_batch <= 37 and not decision.is_fact
    assert len({size for size in decision.limit.attempts if size > 37}) == 4
    assert {row.outcome for row in device.stored.observations} == {"fits"}
    with pytest.raises(WorkerLost):
        Device(0, 1000, failure=lambda size: Failure.TIMED_OUT).ask(Request())


def test_short_data_lowers_a_ceiling_but_not_a_size_that_was_asked_for():
    limit = Device(0, 1000, sample_count=100).ask(Request()).limit
    assert (limit.max_batch, limit.bound) == (100, "ceiling")
    with pytest.raises(InvalidWorkload, match="only 100 samples"):
        Device(0, 1000, sample_count=100).ask(Request(sizes=[128]))


def test_a_split_is_compared_on_a_hit_too():
    device, request = Device(0, 10**6), Request(sizes=[2048], remedies=("split",))
    assert device.ask(request).outcome == "split"
    device.comparison = Comparison(difference="7.49 became 4.63")
    refused = device.ask(request)
    assert (refused.outcome, refused.limit.attempts) == ("too_big", ())
    assert "7.49 became 4.63" in refused.message
    assert device.ask(replace(request, remedies=("inexact_split",))).inexact_split == "7.49 became 4.63"
