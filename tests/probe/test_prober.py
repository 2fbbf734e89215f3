import copy
import pickle
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hpo_batch as hb
from tests.models import ADAM, MIB, classify, failing_above, labelled, mlp, workload
from tests.oracle import training_peak

ISOLATIONS = pytest.mark.parametrize("isolation", ["process", "inline"])


@ISOLATIONS
def test_nothing_fits_when_the_weights_alone_are_too_big(isolation):
    limit = hb.Prober(budget="1MiB", isolation=isolation).probe(workload(mlp(16, 50_000, 4)))
    assert (limit.max_batch, limit.bound, limit.attempts) == (0, "memory", ())
    assert limit.breakdown.weights == limit.breakdown["gradients"] == 4 * (21 * 50_000 + 4)
    assert "No batch fits" in str(limit)


def test_activations_rule_one_sample_out_only_by_measurement():
    work = workload(data=lambda size: torch.randn(size, 2000, 16), loss=lambda m, b: m(b).mean())
    prober = hb.Prober(budget="1MiB")
    limit = prober.probe(work)
    assert (limit.max_batch, limit.attempts[-1]) == (0, 1)
    assert limit.breakdown.activations > limit.budget_bytes
    assert prober.probe(work).attempts == ()


def test_ten_samples_are_the_ceiling_and_a_request_for_64_is_really_run():
    work, prober = workload(data=TensorDataset(*labelled(10))), hb.Prober(budget="4MiB")
    assert (limit := prober.probe(work)).attempts == (10,)
    assert (limit.max_batch, limit.bound) == (10, "ceiling")
    assert prober.probe(work, up_to=64).attempts == (64,)
    assert (smaller := prober.probe(work, up_to=20)).attempts == ()
    assert smaller.max_batch == 20


def test_a_function_that_runs_out_of_samples_lowers_the_ceiling():
    x, y = labelled(100)
    work = workload(data=lambda size: (x[:size], y[:size]))
    assert hb.Prober(budget="4MiB").probe(work).max_batch == 100
    with pytest.raises(hb.WorkloadError, match="only 100 samples"):
        hb.check(None, work, batch_size=128, prober=hb.Prober(budget="4MiB"))


def test_batch_norm_with_room_for_one_sample_only_fits_nothing():
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(16))

    def loss(model, batch):
        return model(batch[:, :16]).mean() + batch.exp().mean()

    work = workload(model, lambda size: torch.randn(size, 80_000), loss=loss)
    assert hb.Prober(budget="1MiB").probe(work).max_batch == 0


def test_another_budget_starts_from_the_stored_bytes():
    work = workload()
    large = hb.Prober(budget="8MiB").probe(work)
    small = hb.Prober(budget="4MiB").probe(work)
    assert len(small.attempts) == 1
    assert training_peak(work, small.max_batch) <= 4 * MIB
    nearly = hb.Prober(budget="8.1MiB").probe(work)
    assert (nearly.attempts, nearly.max_batch) == ((), large.max_batch)
    assert hb.Prober(budget="64MiB").probe(work, up_to=500).attempts == ()


@ISOLATIONS
def test_an_error_above_some_size_is_a_kernel_bound(isolation):
    def refuse():
        raise RuntimeError("CUDA error: invalid configuration argument")

    prober, work = hb.Prober(budget="4MiB", isolation=isolation), failing_above(37, refuse)
    limit = prober.probe(work, up_to=64)
    assert (limit.max_batch, limit.bound) == (37, "kernel")
    assert "invalid configuration argument" in limit.message
    again = prober.probe(work, up_to=64)
    assert (again.max_batch, again.bound, again.attempts) == (37, "kernel", ())


def test_a_limit_that_the_trace_meets_too_costs_two_attempts():
    def loss(model, batch):
        assert len(batch[0]) <= 300, "the memory bank holds 300"
        return classify(model, batch)

    prober = hb.Prober(budget="4MiB")
    limit = prober.probe(workload(loss=loss))
    assert (limit.max_batch, limit.bound, limit.attempts) == (300, "kernel", (300, 301))
    assert prober.probe(workload(loss=loss)).attempts == ()


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("GET was unable to find an engine")],
)
def test_an_oom_that_the_curve_does_not_foresee_is_bracketed(error):
    def refuse():
        raise error

    limit = hb.Prober(budget="4MiB").probe(failing_above(37, refuse), up_to=64)
    assert 34 <= limit.max_batch <= 37
    assert limit.bound == "memory"


@ISOLATIONS
@pytest.mark.parametrize("text", ["a plain bug", "GET was unable to find an engine"])
def test_a_bug_is_an_error_with_its_traceback_and_no_row(isolation, text, tmp_path):
    def buggy_loss(model, batch):
        raise RuntimeError(text)

    prober = hb.Prober(store=tmp_path / "s.db", budget="4MiB", isolation=isolation)
    with pytest.raises(hb.WorkloadError, match=f"(?s)in buggy_loss.*{text}"):
        prober.probe(workload(loss=buggy_loss), up_to=8)
    assert hb.Store(tmp_path / "s.db").results() == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss": lambda model, batch: model(batch[0])}, r"scalar, not shape \(\d+, 4\)"),
        ({"loss": lambda model, batch: 1.0}, "returned float"),
        ({"loss": lambda model, batch: classify(model, batch).detach()}, "no gradient"),
        ({"step": lambda model, batch, optimizer: None}, "never stepped"),
        ({"step": lambda model, batch, optimizer: optimizer.step()}, "never stepped"),
        ({"data": DataLoader([])}, "empty"),
        ({"data": lambda size: labelled(8)}, "same shapes"),
        ({"model": lambda: "resnet"}, "must return an nn.Module"),
        ({"optimizer": torch.optim.LBFGS}, "needs a closure"),
        ({"data": [torch.ones(1, 16), torch.ones(2, 16)], "loss": lambda m, b: m(b).mean()}, "equal size"),
        ({"model": nn.ReLU()}, "no parameters"),
        ({"optimizer": lambda parameters: None}, "must return a torch optimizer"),
    ],
)
def test_a_workload_that_cannot_be_measured_is_an_error_and_no_huge_limit(options, cause):
    with pytest.raises(hb.WorkloadError, match=cause):
        hb.Prober(budget="4MiB").probe(workload(**options))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 12}, 'Did you mean "12GiB"'),
        ({"margin": 5}, "margin is a share"),
        ({"isolation": "thread"}, '"process" or "inline"'),
        ({"timeout": 0}, "positive number of seconds"),
        ({"device": "cuda:99"}, "GPU"),
        ({"device": "mps"}, "not supported"),
        ({"device": "fastest"}, "not a device"),
    ],
)
def test_bad_settings_are_refused_at_once(options, cause):
    with pytest.raises(hb.Error, match=re.escape(cause)):
        hb.Prober(**options)


@pytest.mark.parametrize("up_to", [0, -4, 2.5, "8", True])
def test_a_bad_ceiling_is_refused(up_to):
    with pytest.raises(hb.Error, match="up_to must be a positive whole number"):
        hb.Prober().probe(workload(), up_to)


def test_the_budget_comes_from_the_environment_or_the_host(monkeypatch):
    psutil = pytest.importorskip("psutil")
    by_default = hb.Prober().probe(workload(), up_to=4).budget_bytes
    assert 0 < by_default <= psutil.virtual_memory().total / 2
    monkeypatch.setenv("HPO_BATCH_BUDGET", "10 MB")
    assert hb.Prober(margin=0.1).probe(workload(), up_to=4).budget_bytes == 9_000_000


def test_threads_that_share_a_pickled_prober_probe_a_model_once():
    prober = pickle.loads(pickle.dumps(hb.Prober(budget="4MiB")))
    with ThreadPoolExecutor(3) as pool:
        limits = list(pool.map(prober.probe, [workload() for _ in range(3)]))
    assert len({limit.max_batch for limit in limits}) == 1
    assert sorted(len(limit.attempts) for limit in limits) == [0, 0, 1]


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.generator, self.reads = np.random.default_rng(0), 0

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.reads += 1
        noise = random.random() + np.random.rand() + self.generator.random() + self.reads
        return torch.randn(16) + noise, index % 4


def train_with(prober):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 4))
    optimizer = ADAM(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    loader = DataLoader(Noisy(), 16, shuffle=True, generator=torch.Generator().manual_seed(1))

    def step(model, batch, optimizer):
        classify(model, batch).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad(set_to_none=False)

    limit = None
    for index, batch in enumerate(loader):
        if prober and index == 2:
            model.eval()
            limit = prober.probe(hb.Workload(model, loader, step=step, optimizer=optimizer))
            assert not any(module.training for module in model.modules())
            model.train()
        step(model, batch, optimizer)
    state = (
        model.state_dict(),
        optimizer.state_dict()["state"],
        torch.rand(1),
        np.random.rand(),
        random.random(),
    )
    return copy.deepcopy(state), limit


@ISOLATIONS
def test_training_gives_the_same_bits_with_no_probe_a_cold_cache_and_a_warm_one(isolation, capfd):
    prober = hb.Prober(budget="4MiB", isolation=isolation)
    (plain, _), (cold, miss), (warm, hit) = train_with(None), train_with(prober), train_with(prober)
    assert (miss.attempts, hit.attempts) == ((64,), ())
    torch.testing.assert_close(cold, plain, rtol=0, atol=0)
    torch.testing.assert_close(warm, plain, rtol=0, atol=0)
    assert capfd.readouterr() == ("", "")


def test_a_hit_copies_no_weights(monkeypatch):
    from hpo_batch.worker.payload_writer import PayloadWriter

    work, prober = workload(mlp(16, 1024, 1024, 4)), hb.Prober(budget="64MiB")
    prober.probe(work, up_to=8)
    sizes, pack = [], PayloadWriter.pack

    def measured(self):
        payload = pack(self)
        sizes.append(len(pickle.dumps(payload)))
        return payload

    monkeypatch.setattr(PayloadWriter, "pack", measured)
    monkeypatch.delattr(PayloadWriter, "write_tensor_data")
    assert prober.probe(work, up_to=8).attempts == ()
    assert 0 < sizes[0] < 50_000
