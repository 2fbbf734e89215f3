import importlib
import sys

import pytest

import hpo_batch as hb


@pytest.mark.parametrize(
    ("extra", "missing"),
    [
        ("lightning", ["lightning", "pytorch_lightning"]),
        ("transformers", ["transformers"]),
        ("transformers", ["accelerate"]),
    ],
)
def test_a_missing_framework_names_its_extra(monkeypatch, extra, missing):
    module = f"hpo_batch.integrations.{extra}"
    monkeypatch.delitem(sys.modules, module, raising=False)
    for package in missing:
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"needs {missing[0]}.*hpo-batch\[{extra}\]") as caught:
        importlib.import_module(module)
    assert isinstance(caught.value, hb.Error)


def test_a_transformers_that_would_probe_the_last_trials_model_is_refused(monkeypatch):
    monkeypatch.delitem(sys.modules, "hpo_batch.integrations.transformers", raising=False)
    monkeypatch.setattr("transformers.__version__", "5.2.0.dev0")
    with pytest.raises(ImportError, match=r"transformers 5\.3 or later, and 5\.2"):
        importlib.import_module("hpo_batch.integrations.transformers")
