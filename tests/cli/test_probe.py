import os
import subprocess
import sys

import pytest

import hpo_batch as hb
from tests.explain.conftest import on_this_device  # noqa: F401
from tests.models import MIB

NETS = """
import torch

def mlp(width):
    return torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.ReLU(), torch.nn.Linear(width, 1))
"""
TRAIN = """
import argparse, dataclasses, optuna, torch
import hpo_batch as hb
from cli_nets import mlp

argparse.ArgumentParser().parse_args()
print("noise at import")
epochs = 3

@dataclasses.dataclass
class Loss:
    scale: float
    def __call__(self, model, batch):
        print("noise in a step")
        return model(batch).mean() * self.scale

def make(width=1024):
    data = lambda size: torch.ones(size, 8)
    return hb.Workload(lambda: mlp(width), data, loss=Loss(2.0), optimizer=torch.optim.Adam, name="mlp")

def workload(trial):
    trial.suggest_categorical("batch_size", [4, 30000])
    width = trial.suggest_categorical("width", [1024, 2**20, 0, -1])
    if width == 0:
        raise optuna.TrialPruned
    return make(width)

def broken():
    return {}["key"]

def forgetful():
    make()

def always_broken(trial):
    return 1 / 0
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, which is not the current one."""
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "cli_nets.py").write_text(NETS)
    (folder / "cli_train.py").write_text(TRAIN)
    monkeypatch.chdir(tmp_path)
    yield folder
    for name in [name for name in sys.modules if name.startswith("cli_")]:
        del sys.modules[name]


def test_probe_measures_stores_and_then_hits(cli, project, monkeypatch):
    ran = cli("probe", f"{project}/cli_train.py:make", "--budget", "16MiB", "--format", "json")
    limit = ran.json
    assert (limit["bound"], limit["device"]) == ("memory", "cpu")
    assert 12 * MIB < limit["peak_bytes"] <= limit["budget_bytes"] < 16 * MIB
    assert str(limit["attempts"][0]) in ran.err and "noise at import" in ran.err
    (stored,) = hb.Store().results("mlp")
    assert (stored.max_batch, stored.signature) == (limit["max_batch"], limit["signature"])
    assert hb.Store().fits("mlp", stored.max_batch)[0].basis == "measured"

    monkeypatch.chdir(project)
    params = ["-p", "width=1024", "-p", "batch_size=4"]
    again = cli("probe", "cli_train:workload", "--budget", "16MiB", *params).out
    assert len(cli("list", *params, "-f", "json").json) == 1
    assert f"at most {limit['max_batch']} (measured)" in again and "none was needed" in again


def test_the_installed_command_keeps_its_json_clean(project):
    (project / "__init__.py").touch()
    package = project.rename(project.with_name("cli_package"))
    (package / "my-train.v2.py").write_text(TRAIN.replace("from cli_nets", "from .cli_nets"))
    command = [
        os.path.join(os.path.dirname(sys.executable), "hpo-batch"),
        "probe",
        "--up-to",
        "4",
        "-f",
        "csv",
    ]
    ran = subprocess.run([*command, "cli_package/my-train.v2.py:make"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    header, row = ran.stdout.splitlines()
    assert header.startswith("name,device,max_batch,bound,") and row.startswith("mlp,cpu,4,ceiling,")


def test_estimate_says_that_it_is_one_and_stores_nothing(cli, project):
    target = f"{project}/cli_train.py:make"
    found = cli("estimate", target, "--budget", "128MiB", "-f", "json").json
    assert (found["basis"], found["bound"]) == ("estimated", "memory")
    assert 64 * MIB < found["estimated_bytes"] <= 128 * MIB
    table = cli("estimate", target, "--gpu", "a100", "--batch-size", 64, "--up-to", 128).out
    for part in ("A100-40GB", "at least 128 (estimated)", "at a batch of 64", "Caveat"):
        assert part in table
    assert not hb.Store().database.path.exists()


def test_estimate_takes_several_gpus(cli, project):
    target, options = f"{project}/cli_train.py:workload", ["-p", "width=1048576", "-p", "batch_size=4"]
    found = cli("estimate", target, *options, "--gpu", "t4, A100,", "--gpu", "Tesla T4", "-f", "json").json
    assert [row["gpu"] for row in found] == ["T4", "A100-40GB"]
    assert found[0] == cli("estimate", target, *options, "--gpu", "T4", "-f", "json").json
    assert found[1]["max_batch"] > 2 * found[0]["max_batch"]
    rows = cli("estimate", target, *options, "--gpu", "T4,A100", "-b", found[1]["max_batch"]).out.splitlines()
    assert [(row.split()[0], row.split()[-1]) for row in rows[1:3]] == [("T4", "no"), ("A100-40GB", "yes")]
    assert "'T5' is not in the catalogue" in cli("estimate", target, "--gpu", "T4,T5").err


def test_explain_prints_and_draws_at_the_trials_batch_size(cli, project, tmp_path, on_this_device):  # noqa: F811
    arguments = ["explain", f"{project}/cli_train.py:workload", "-p", "width=1024", "-p", "batch_size=30000"]
    found = cli(*arguments, "--budget", "128MiB", "-f", "json").json
    assert (found["batch_size"], found["fits"], found["options"][0]["fits"]) == (30000, False, True)
    assert (found["tensors"][0]["shape"], found["tensors"][0]["dtype"]) == ([30000, 1024], "float32")
    ran = cli(*arguments, "-b", 8, "--gpu", "t4", "--plot", tmp_path / "step.svg")
    assert ran.out.startswith("Batch 8 fits on the T4") and "<svg" in (tmp_path / "step.svg").read_text()
    assert "must end in .png" in cli(*arguments, "--plot", "step.txt").err
    assert "no batch size of its own" in cli("explain", f"{project}/cli_train.py:make").err


def test_preview_sorts_a_space_by_what_fits(cli, project):
    arguments = ["preview", f"{project}/cli_train.py:workload", "--budget", "128MiB", "--trials", 24]
    ran = cli(*arguments, "--format", "json")
    found = ran.json
    # Width 2**20 has 160 MiB of weights, gradients and state. 30,000 x 1024 floats take 117 MiB.
    for trial in found["trials"]:
        on_width = {2**20: "too_big", 0: "pruned", -1: "failed"}
        on_size = "fits" if trial["params"]["batch_size"] == 4 else "smaller_batch"
        assert trial["verdict"] == on_width.get(trial["params"]["width"], on_size)
    assert all(found[verdict] for verdict in ("fits", "smaller_batch", "too_big", "pruned", "failed"))
    assert found["share_fits"] == found["fits"] / (24 - found["pruned"] - found["failed"])
    assert found["share_interval"][0] < found["share_fits"] < found["share_interval"][1]
    assert "Trial 24 of 24" in ran.err
    table = cli(*arguments[:-1], 8, "--batch-size", 2).out
    assert "of the space fits a budget of 128MiB" in table and "only ~" not in table
    assert max(map(len, table.splitlines())) <= 80


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("probe cli_train.py", "file.py:function or module:function"),
        ("probe absent.py:make", "no file absent.py"),
        ("probe cli_absent.sub:make", "no module 'cli_absent.sub'"),
        ("probe cli_train.py:mkae", "Did you mean 'make'"),
        ("probe cli_train.py:epochs", "not a function"),
        ("probe cli_train.py:forgetful", "returned a NoneType"),
        ("probe cli_train.py:broken", "in broken"),
        ("probe cli_faulty:make", "No module named 'cli_nowhere'"),
        ("probe cli_train.py:workload", "--param batch_size=VALUE"),
        ("probe cli_train.py:workload -p batch_size=4 -p width=1024 -p depth=2", "never asks for 'depth'"),
        ("probe cli_train.py:workload -p batch_size=4 -p width=0", "prunes"),
        ("probe cli_train.py:forgetful -p width=8", "takes no trial"),
        ("probe cli_train.py:make --budget 12", 'Did you mean "12GiB"'),
        ("probe cli_train.py:make --isolation thread", "isolation must be"),
        ("estimate cli_train.py:make", "--gpu NAME or --budget SIZE"),
        ("estimate cli_train.py:make --gpu A1000", "not in the catalogue"),
        ("preview cli_train.py:forgetful --gpu T4", "one argument, the trial"),
        ("preview cli_train.py:always_broken --gpu T4", "ZeroDivisionError"),
        ("preview cli_train.py:workload --gpu T4 --batch-size bs", "none of the parameters"),
    ],
)
def test_a_bad_target_gets_its_cause_and_none_of_our_frames(cli, project, monkeypatch, command, cause):
    (project / "cli_faulty.py").write_text("import cli_nowhere")
    monkeypatch.chdir(project)
    ran = cli(*command.split())
    assert (ran.code in (1, 2), ran.out) == (True, "")
    assert cause in ran.err
    assert "Traceback" not in ran.err and "targets.py" not in ran.err


def test_probe_finds_the_largest_input(cli, project):
    probe = ["probe", f"{project}/cli_train.py:make", "--budget", "1MiB", "--isolation", "inline"]
    found = cli(*probe, "--largest", "64:99999", "--multiple-of", "2048", "-b", "4", "--format", "json").json
    assert found == {"largest": 4096, "batch_size": 4, "device": "cpu"}
    for wrong, words in [(["--largest", "64"], "two whole numbers"), (["-b", "4"], "go with --largest")]:
        ran = cli(*probe, *wrong)
        assert ran.code and words in " ".join(ran.err.split())
