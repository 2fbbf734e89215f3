"""Objects that libraries make, or that people paste into their scripts, reach the worker as they are."""

import importlib
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import hpo_batch as hb
from hpo_batch.user_code import is_users
from tests.models import classify, mlp, workload
from tests.oracle import training_peak

MIB = 2**20
LIBRARY = """
MISSING = object()

class Level(int):
    def __new__(cls):
        return int.__new__(cls, 7)

class Options:
    def __init__(self, **values):
        self._values = values
    def __getattr__(self, name):
        if name not in self._values:
            raise AttributeError(name)
        return self._values[name]

LEVEL, OPTIONS = Level(), Options(floats=1)

def floats(given=MISSING, other=None):
    assert other is MISSING
    return OPTIONS.floats * LEVEL if given is MISSING else 0
"""


def probe(work, **settings):
    return hb.Prober(budget="16MiB", **settings).probe(work, up_to=4)


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(name):
        (tmp_path / f"{name}.py").write_text(LIBRARY)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(name)

    return load


def test_a_checkouts_sentinels_and_odd_globals_survive_and_its_changes_travel(load):
    library = load("checked_out")
    library.OPTIONS, missing = library.Options(floats=2**17), library.MISSING
    work = workload(
        loss=lambda model, batch: classify(model, batch) + torch.ones(library.floats(other=missing)).sum()
    )
    assert probe(work).peak_bytes > 7 * 2**19


def test_what_pip_has_put_in_any_folder_is_a_library(load, tmp_path):
    (tmp_path / "some-1.0.dist-info").mkdir()
    (tmp_path / "some-1.0.dist-info" / "RECORD").write_text("installed.py,,\n")
    assert not is_users(load("installed"))


def test_an_optimizer_class_of_the_script_works_after_its_first_instance():
    class Signs(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})

        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight -= self.state[weight].setdefault("last", weight.grad.sign())

    first = probe(workload(optimizer=Signs))
    Signs(mlp().parameters())  # torch wraps the class's `step` now
    later = probe(workload(optimizer=Signs))
    assert later.signature == first.signature and later.breakdown.optimizer == later.breakdown.weights


def test_a_step_may_name_one_of_torchs_backends():
    assert probe(workload(loss=lambda m, b: classify(m, b) + torch.backends.cudnn.benchmark)).max_batch == 4


class Estimator:
    """Like skorch's, it pickles its parts itself. Like ignite's, its handlers refer to it weakly."""

    def __init__(self):
        self.model = mlp()
        self.optimizer, self.myself = torch.optim.Adam(self.model.parameters()), weakref.ref(self)

    def __getstate__(self):
        return {"weights": self.model.state_dict()}

    def train_step(self, batch):
        self.optimizer.zero_grad()
        classify(self.myself().model, batch).backward()
        self.optimizer.step()


@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_a_trainer_object_still_holds_the_workloads_model(isolation):
    net = Estimator()
    work = workload(net.model, step=lambda model, batch, _: net.train_step(batch), optimizer=net.optimizer)
    assert probe(work, isolation=isolation).breakdown.optimizer > 0
    assert not net.optimizer.state and all(weight.grad is None for weight in net.model.parameters())


def test_gradients_for_each_sample_through_torch_func():
    def step(model, batch, optimizer):
        def loss(weights, inputs, label):
            return F.cross_entropy(torch.func.functional_call(model, weights, inputs), label)

        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, *batch)
        for name, weight in model.named_parameters():
            weight.grad = gradients[name].mean(0)
        optimizer.step()

    work = workload(step=step)
    limit = hb.Prober(budget=8 * MIB).probe(work)
    assert 0.8 * 8 * MIB <= training_peak(work, limit.max_batch) <= 8 * MIB


class Lookup(nn.Module):
    def __init__(self, moves_its_inputs=True):
        super().__init__()
        self.table, self.head = nn.Embedding(2**18, 64), nn.Linear(64, 8).cuda()
        self.moves_its_inputs = moves_its_inputs

    def forward(self, ids):
        return self.head(self.table(ids.cpu()).cuda() if self.moves_its_inputs else self.table(ids))


@pytest.mark.null_gpu(mib=4096, shared=True)
@pytest.mark.parametrize(
    ("make", "is_counted"),
    [(lambda: Lookup(), False), (lambda: Lookup, False), (lambda: Lookup(moves_its_inputs=False), True)],
    ids=["instance", "function", "to be moved later"],
)
def test_a_table_stays_on_the_host_if_the_step_runs_that_way(make, is_counted):
    ids = lambda size: torch.zeros(size, dtype=torch.long)  # noqa: E731
    work = hb.Workload(make(), ids, loss=lambda model, batch: model(batch).mean(), optimizer=torch.optim.SGD)
    limit = hb.Prober(budget="1GiB").probe(work, up_to=4)
    assert (limit.peak_bytes > 128 * MIB, limit.breakdown.weights > 64 * MIB) == (is_counted, is_counted)
