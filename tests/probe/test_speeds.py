"""`Prober.speeds`. No test here rests on a real time: `benchmarks/speeds.py` compares those."""

import json
from pathlib import Path

import pytest
from torch import nn

import hpo_batch as hb
from hpo_batch.errors import UsageError
from hpo_batch.probe.request import Request
from tests.models import MIB, classify, labelled, mlp, workload
from tests.probe.simulated import Device

H100 = Path(__file__).parent.parent / "recordings" / "h100" / "speeds.jsonl"
CURVES = [json.loads(line) for line in H100.read_text().splitlines()]
TIMED = Request(is_timed=True)


@pytest.mark.parametrize("curve", CURVES, ids=[curve["case"] for curve in CURVES])
def test_on_a_real_h100s_curves_five_sizes_find_the_efficient_batch(curve):
    seconds = {row["batch"]: row["step_ms"] / 1000 for row in curve["sizes"]}
    best = max(size / each for size, each in seconds.items())
    efficient = min(size for size, each in seconds.items() if size / each >= 0.9 * best)
    device = Device(0, int(10**9 / (1.5 * max(seconds))), is_gpu=True, seconds=seconds.__getitem__)

    speeds = device.ask(TIMED).speeds

    assert speeds.efficient_batch == efficient and len(device.timed) <= 5
    assert [row.batch_size for row in speeds] == sorted(device.timed)
    assert (device.ask(TIMED).speeds, len(device.timed)) == (speeds, len(speeds))


@pytest.mark.parametrize("best", [1, 4, 32, 256])
def test_it_finds_a_best_speed_below_the_limit(best):
    def seconds(size):
        return size * max(size / best, best / size) ** 0.5

    assert Device(0, 10**6, seconds=seconds).ask(TIMED).speeds.efficient_batch == best


def test_a_time_taken_beside_other_work_is_told_of_and_not_stored():
    device = Device(0, 10**6, is_idle=False)
    decision = device.ask(TIMED)
    assert decision.speeds and "not stored" in decision.warnings[0]
    device.is_idle, device.timed = True, []
    assert len(device.ask(TIMED).speeds) == len(device.timed) > 0


def test_a_time_shows_no_size_to_be_safe():
    device = Device(0, 10**6, seconds=lambda size: size)
    device.ask(TIMED)
    timed = tuple(row for row in device.stored.observations if row.variant == "timed")
    device.stored = type(device.stored)(observations=timed)
    assert device.ask(Request(sizes=[512])).limit.attempts == (512,)


def test_nothing_fits():
    speeds = Device(2 * 10**9, 1).ask(TIMED).speeds
    assert (list(speeds), speeds.efficient_batch, str(speeds)) == ([], 0, "No batch fits.")


def own_loop(model, loader, optimizer):
    for batch in loader:
        classify(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore:Other processes were using")
@pytest.mark.parametrize(
    ("work", "sizes"),
    [
        (workload(nn.Sequential(mlp(), nn.BatchNorm1d(4))), {2, 4}),
        (workload(train=own_loop, multiple_of=3), {3, 6}),
        (hb.Workload(mlp, labelled, evaluate=classify), {1, 2, 4}),
    ],
    ids=["batch norm", "own loop", "predicts"],
)
def test_it_times_real_steps_at_sizes_that_the_step_takes(work, sizes):
    speeds = hb.Prober(budget=8 * MIB, isolation="inline").speeds(work, up_to=7)
    assert speeds[-1].batch_size == max(sizes) and {row.batch_size for row in speeds} <= sizes
    assert all(row.samples_per_second == row.batch_size / row.step_seconds > 0 for row in speeds)
    assert 0 < speeds[0].peak_bytes < speeds[-1].peak_bytes < 8 * MIB
    assert f"{speeds.efficient_batch} is the smallest batch within 10%" in str(speeds)


def test_ranks_are_not_timed():
    with pytest.raises(UsageError, match="Leave out parallel="):
        hb.Prober(isolation="inline").speeds(workload(parallel=hb.DDP(2)))
