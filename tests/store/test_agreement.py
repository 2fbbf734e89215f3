"""The probe and every query judge random rows alike."""

import random
from dataclasses import replace

import pytest

import hpo_batch as hb
from hpo_batch.memory.safe_sizes import bears_on
from hpo_batch.probe.bracket import Bracket
from hpo_batch.store.cache import ProbeCache
from hpo_batch.store.exchange import Measurements
from hpo_batch.units import GIB, MIB
from tests.store import reports
from tests.store.lab import save
from tests.store.reports import A100, SIGNATURE, observation

SIZES = range(1, 13)
BUDGETS = (6 * GIB, 9 * GIB, 14 * GIB)
GPUS = (A100, replace(A100, capacity_bytes=A100.capacity_bytes + 11 * MIB))


def probe_calls_safe(store, curve, size, allowed_bytes):
    """Whether a probe that is asked for this size grants it from the stored rows, with no real step."""
    rows = [
        seen for seen in ProbeCache(store).lookup(SIGNATURE, A100).observations if bears_on(seen, "train")
    ]
    return Bracket(curve, rows, allowed_bytes=allowed_bytes, up_to=size).best == size


def random_observation(draw, outcomes):
    """About 1 GiB a sample, with an outcome that need not be monotone in the size."""
    size, allowed_bytes, outcome = draw.choice(SIZES), draw.choice(BUDGETS), draw.choice(outcomes)
    peak_bytes = MIB + int(size * GIB * draw.uniform(0.9, 1.1))
    mode = draw.choice(["train"] * 4 + ["split", "eval"])
    return observation(
        size,
        "oom" if outcome == "fits" and peak_bytes > allowed_bytes else outcome,
        mode=mode,
        variant="" if mode == "train" else "other",
        allowed_bytes=allowed_bytes,
        peak_bytes=peak_bytes,
        tensor_bytes=peak_bytes if outcome == "fits" else 0,
    )


def random_store(draw, path):
    """Probes on two nodes, then hits under several names, and then OOMs in training."""
    store, curve = hb.Store(path), replace(reports.curve(), caching=draw.random() < 0.5)
    for host, gpu in zip(("node-1", "node-2"), GPUS, strict=True):
        seen = [random_observation(draw, ["fits"] * 8 + ["oom", "kernel"]) for _ in range(4)]
        learned = Measurements(curves={("train", ""): curve}, observations=tuple(seen))
        save(store, reports.report(environment=gpu, learned=learned, limit=None), host=host)
    for size in draw.sample(SIZES, 6):
        if probe_calls_safe(store, curve, size, budget := draw.choice(BUDGETS)):
            hit = reports.hit(size, "ceiling", budget, name=f"net-{size}", environment=draw.choice(GPUS))
            save(store, hit, host="node-3")
    for _ in range(draw.randrange(3)):
        late = reports.measured(random_observation(draw, ["late_oom"]), environment=draw.choice(GPUS))
        save(store, late, host="node-3")
    return store, curve


@pytest.mark.parametrize("seed", range(20))
def test_fits_list_and_forget_agree_with_the_probe(tmp_path, seed):
    store, curve = random_store(random.Random(seed), tmp_path / "store.db")
    rows = ProbeCache(store).lookup(SIGNATURE, A100).observations
    budgets = {seen.allowed_bytes for seen in rows if bears_on(seen, "train")}
    safe = [size for size in SIZES if any(probe_calls_safe(store, curve, size, one) for one in budgets)]
    assert [n for n in SIZES if any(gpu.basis == "measured" for gpu in store.fits(SIGNATURE, n))] == safe

    def listed_and_safe():
        listed = {(one.name, one.max_batch, one.budget_bytes) for one in store.results() if one.max_batch}
        return listed, {one for one in listed if probe_calls_safe(store, curve, *one[1:])}

    before, still_safe = listed_and_safe()
    assert before == still_safe
    lowered = {result.name for result in store.results(late_oom=True)}

    store.forget(host="node-1", yes=True)
    after, still_safe = listed_and_safe()
    assert after == still_safe
    assert {
        one for one in before if one[0] not in lowered and probe_calls_safe(store, curve, *one[1:])
    } <= after
