"""What a user runs first, on `cuda`: the demo's study, the manual's examples and the GPU benchmark."""

import subprocess
import sys
from pathlib import Path

import pytest

import hpo_batch as hb
from studies import digits
from tests import manual, null_gpu

pytestmark = pytest.mark.null_gpu(gpu="H100", shared=True, imports=["lightning", "transformers.trainer"])

PAGES = {page.name: page for page in manual.PAGES_WITH_EXAMPLES}
WITHOUT_A_GPU = ("cli.md", "estimate.md")  # they probe the CPU, or only predict
ON_EACH_GPU = ("README.md", "first-study.md", "gradient-accumulation.md", "own-loop.md")


@pytest.mark.parametrize("name", ON_EACH_GPU)
def test_a_page_of_the_manual_runs_on_each_gpu(gpu, name, tmp_path):
    assert manual.run(PAGES[name], tmp_path)


@pytest.mark.parametrize("name", [name for name in PAGES if name not in (*WITHOUT_A_GPU, *ON_EACH_GPU)])
def test_a_page_of_the_manual_runs(name, tmp_path):
    assert manual.run(PAGES[name], tmp_path)


def test_the_demo_fits_shrinks_and_prunes_with_no_oom_in_training():
    study = digits.main(["--short", "--workers=1"])
    outcomes = {trial.user_attrs["hpo_batch:outcome"] for trial in study.trials}
    assert outcomes == {"fits", "shrunk", "too_big"}
    assert hb.Prober().device.type == "cuda" and len(study.trials) == digits.SHORT_TRIALS


def test_the_demo_learns():
    if null_gpu.active():
        pytest.skip("Only for a real GPU (make test-gpu): the null GPU computes no values")
    assert digits.main(["--short"]).best_trial.user_attrs["accuracy"] > 0.2


def run_benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", "resnet50", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_the_benchmark_meets_its_targets_and_says_where_it_ran():
    ended = run_benchmark()
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert ("This is the null GPU" in ended.stdout) == null_gpu.active()


def test_the_benchmark_records_only_a_real_gpu(tmp_path):
    ended = run_benchmark("--record", tmp_path)
    assert ("this is the null GPU" in ended.stderr) == null_gpu.active()
    assert len(list(tmp_path.glob("*.json.gz"))) == (0 if null_gpu.active() else 1)
