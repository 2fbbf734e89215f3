"""With room to spare, a check on a GPU runs two plain steps, which hold only for three times their need."""

import pytest
import torch

import hpo_batch as hb
from hpo_batch.device.flags import read_flags
from tests.models import MIB, classify, mlp, workload
from tests.sandbox.escape import really_write

pytestmark = pytest.mark.null_gpu(gpu="T4", mib=8192, shared=True)


def logged(path, model=None, **options):
    """Each real forward pass writes down how it ran."""

    def loss(model, batch):
        if type(batch[0]) is torch.Tensor:
            really_write(path, f"{len(batch[0])} {read_flags()['cudnn_benchmark']}\n", mode="a")
        return classify(model, batch)

    return workload(model or mlp(16, 4096, 4), loss=loss, **options)


def test_two_steps_of_one_shape_run_without_autotuning(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with hb.check(None, logged(tmp_path / "steps", evaluate=classify), 1024) as plan:
        assert (plan.limit.attempts, plan.eval_batch_size) == ((1024,), 1024)
    assert (tmp_path / "steps").read_text().splitlines() == ["1024 False"] * 2


def test_they_do_not_compile(tmp_path):
    def backend(graph, inputs):
        really_write(tmp_path / "compiled")
        return graph.forward

    hb.check(None, workload(torch.compile(mlp(), backend=backend)), 64).release()
    assert not (tmp_path / "compiled").exists()


def test_their_row_holds_only_where_three_times_its_peak_is_allowed(tmp_path):
    def check(**options):
        with hb.check(None, logged(tmp_path / "steps"), 4096, prober=hb.Prober(**options)) as plan:
            return plan.limit

    peak_bytes = check().peak_bytes
    assert check(budget=3.3 * peak_bytes).attempts == ()
    assert [gpu.basis for gpu in hb.Store().fits(check().signature, 4096)].count("measured") == 1
    assert check(budget=2.5 * peak_bytes).attempts == (4096,)
    assert "2560 False" in (tmp_path / "steps").read_text(), "the short last batch"
    assert check(budget=1.3 * peak_bytes).attempts == ()


@pytest.mark.parametrize(("size", "is_quick"), [(1024, True), (16384, False)])
def test_a_capped_trial_reserves_three_times_its_need_or_is_confirmed_in_full(tmp_path, size, is_quick):
    hb.check(None, logged(tmp_path / "first"), size).release()
    with hb.check(None, logged(tmp_path / "second"), size, prober=hb.Prober(device="auto")) as plan:
        cap_bytes = torch.cuda.get_per_process_memory_fraction() * 8192 * MIB
        assert (plan.limit.attempts == (), cap_bytes >= 3 * plan.limit.peak_bytes) == (is_quick, is_quick)
