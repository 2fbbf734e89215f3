"""The worker runs the same program, and nothing is imposed on how that is written."""

import contextvars
import copy
import functools
import importlib
import os
import sys
import threading
from pathlib import Path

import optuna
import pytest
import torch
from torch import nn

import hpo_batch as hb
from hpo_batch.worker import launch
from tests.models import ADAM, classify, mlp, workload

NETWORK = """
from torch import nn

WIDTH = 8

class Settings:
    depth = 1

def build():
    import {name}_options as options
    layers = [nn.Linear(16, 16, bias=options.VALUES["bias"]) for _ in range(Settings.depth)]
    return nn.Sequential(*layers, nn.Linear(16, WIDTH))
"""


@pytest.fixture
def network(tmp_path, monkeypatch, request):
    name = request.node.name
    (tmp_path / f"{name}.py").write_text(NETWORK.format(name=name))
    (tmp_path / f"{name}_options.py").write_text("VALUES = {'bias': True}")
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module(name), importlib.import_module(f"{name}_options")


def probe(work, **settings):
    return hb.Prober(budget="16MiB", **settings).probe(work, up_to=4)


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def test_changed_globals_and_class_attributes_travel(network):
    module, options = network
    module.WIDTH, module.Settings.depth, options.VALUES["bias"] = 300, 3, False
    assert probe(workload(module.build)).breakdown.weights == weight_bytes(module.build())


def test_a_file_that_is_edited_in_mid_study_does_not_change_the_step(network):
    module, _ = network
    first = probe(workload(module.build))
    Path(module.__file__).write_text("def build(): raise NotImplementedError('half written')")
    assert probe(workload(module.build)).signature == first.signature


def test_the_folder_the_environment_and_torchs_flags_travel(tmp_path, monkeypatch):
    probe(workload())  # the fork server is up before they change
    (tmp_path / "width.txt").write_text("64")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WIDTH_FILE", "width.txt")

    def build():
        assert torch.are_deterministic_algorithms_enabled()
        with open(os.environ["WIDTH_FILE"]) as file:
            return nn.Linear(16, int(file.read()), bias=False)

    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)
    try:
        assert probe(workload(build)).breakdown.weights == 16 * 64 * 8
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_an_optimizers_attributes_and_hooks_and_tied_weights_travel(isolation):
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False))
    model[1].weight = model[0].weight
    optimizer = ADAM(model.parameters())
    optimizer.floats = 2**20
    optimizer.register_step_post_hook(lambda optimizer, *_: torch.ones(optimizer.floats).sum())
    limit = probe(workload(model, optimizer=optimizer), isolation=isolation)
    assert limit.breakdown.weights == 16 * 16 * 4
    assert limit.peak_bytes > 4 * 2**20
    assert not optimizer.state
    assert model[0].weight.untyped_storage().resizable()


def test_a_trial_travels_as_a_read_only_snapshot(tmp_path):
    study = optuna.create_study(storage=f"sqlite:///{tmp_path}/optuna.db")
    trial = study.ask()
    width = trial.suggest_int("width", 8, 64)

    def build():
        trial.set_user_attr("built", True)
        return nn.Linear(16, trial.suggest_int("width", 8, 64), bias=False)

    assert probe(workload(build)).breakdown.weights == 16 * width * 4
    with pytest.raises(hb.WorkloadError, match="suggests 'depth' for the first time"):
        probe(workload(lambda: mlp(16, trial.suggest_int("depth", 4, 9))))
    assert (study.trials[0].params, study.trials[0].user_attrs) == ({"width": width}, {})


@pytest.mark.parametrize("holder", ["closure", "attribute"])
def test_what_cannot_be_sent_is_named_and_works_inline(holder):
    metrics_lock, model = threading.Lock(), mlp()

    def loss(model, batch):
        with metrics_lock:
            return classify(model, batch)

    if holder == "attribute":
        model.metrics_lock = metrics_lock
    work = workload(model, loss=loss if holder == "closure" else classify)
    with pytest.raises(hb.Error, match=r"'metrics_lock', a _thread.lock.*isolation=\"inline\""):
        probe(work)
    assert probe(work, isolation="inline").max_batch == 4
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_bug_in_our_pickler_is_not_taken_for_a_value_that_cannot_be_sent(monkeypatch):
    monkeypatch.setattr("hpo_batch.worker.pickler.reduce_special", None)
    with pytest.raises(TypeError, match="not callable") as raised:
        probe(workload())
    assert not isinstance(raised.value, hb.Error)


def test_a_class_from_a_notebook_cell_and_a_step_that_prints(monkeypatch, capfd):
    cell = {"__name__": "__main__", "nn": nn}
    exec(
        "class Net(nn.Linear):\n  def forward(self, x): print(1); return super().forward(x)",
        cell,
    )
    assert probe(workload(cell["Net"](16, 4))).max_batch == 4
    assert capfd.readouterr() == ("", "")


def test_spawned_workers_give_the_forked_ones_answer(monkeypatch, tmp_path):
    forked = probe(workload())
    monkeypatch.setattr(launch, "_can_fork", False)
    spawned = probe(workload(), store=tmp_path / "other.db")
    assert spawned == forked


def test_a_full_disk_stops_no_probe(monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(sys.modules["tempfile"], "mkstemp", full)
    assert probe(workload()).attempts == (4,)


def test_a_file_that_was_edited_before_the_first_probe_does_not_change_the_step(network):
    module, _ = network
    Path(module.__file__).write_text("def build(): raise NotImplementedError('half written')")
    assert probe(workload(module.build)).breakdown.weights == weight_bytes(module.build())


def test_a_patched_method_and_a_global_hook_travel(network):
    module, _ = network
    module.Settings.scratch = lambda self: torch.ones(2**20).sum()
    settings = module.Settings()
    assert probe(workload(loss=lambda m, b: classify(m, b) + settings.scratch())).peak_bytes > 4 * 2**20
    with nn.modules.module.register_module_forward_hook(lambda _, __, out: out + torch.ones(2**20).sum()):
        assert probe(workload()).peak_bytes > 4 * 2**20


def with_context_variable():
    model = mlp()
    model.collector = contextvars.ContextVar("collector", default=None)
    return model


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("isolation", ["process", "inline"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(16, 4))),
        lambda: torch.jit.script(mlp()),
        lambda: nn.Sequential(torch.jit.script(mlp())),
        with_context_variable,
    ],
    ids=["parametrized", "script", "script inside", "context variable"],
)
def test_modules_that_torch_does_not_pickle_are_probed_and_left_alone(make, isolation):
    model = make().eval()
    before = copy.deepcopy(model.state_dict())
    limit = probe(workload(model, optimizer=ADAM(model.parameters())), isolation=isolation)
    assert (limit.max_batch, limit.breakdown.gradients) == (4, weight_bytes(model))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_inline_refuses_to_share_a_module_that_it_cannot_copy():
    class Stubborn(nn.Linear):
        def __getstate__(self):
            raise TypeError("no copies")

    with pytest.raises(hb.Error, match=r"Stubborn.*a probe would change it"):
        probe(workload(Stubborn(16, 4)), isolation="inline")


@functools.cache
def table(width):
    return torch.ones(width)


def test_inline_leaves_no_fake_tensor_in_a_cache():
    probe(workload(loss=lambda model, batch: (model(batch[0]) * table(4)).mean()), isolation="inline")
    assert type(table(4)) is torch.Tensor


@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_a_factory_may_copy_a_pretrained_model(isolation):
    pretrained = mlp()
    limit = probe(workload(lambda: copy.deepcopy(pretrained)), isolation=isolation)
    assert (limit.signature, limit.attempts) == (probe(workload(pretrained)).signature, (4,))


@pytest.mark.parametrize("name", ["datasets", "scipy"])
def test_a_module_that_has_a_librarys_name_gets_its_globals(name, tmp_path, monkeypatch):
    launch.launch(["scipy"], (tmp_path / "log").open("w+b")).finish()  # the fork server has the library
    (tmp_path / f"{name}.py").write_text(
        "import torch\nWIDTH = 8\ndef build(): return torch.nn.Linear(16, WIDTH)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    spec = importlib.machinery.PathFinder.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    module.WIDTH = 300
    assert probe(workload(module.build)).breakdown.weights == weight_bytes(module.build())
