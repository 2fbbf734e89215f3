"""Installed outside the checkout, the package runs a study from a script with no main guard."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests import manual
from tests.manual import ROOT


def documented_script():
    """At a sixteenth of its size. The manual's own tests run all of it."""
    code = "".join(example.code for example in manual.examples_of(ROOT / "docs" / "first-study.md"))
    code = code.replace(
        "hb.optimize(study, objective,", "hb.optimize(study, objective, workers=1,"
    )  # repeatable
    return manual.with_few_trials(code, most=4).replace("3, 32, 32", "3, 8, 8").replace("256MiB", "16MiB")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "hpo_batch", folder / "hpo_batch")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *command, cwd=folder)
    return folder


def test_from_a_wheel_and_then_from_a_git_url_a_second_process_runs_no_step(repository, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, repository)
    (wheel,) = tmp_path.glob("hpo_batch-*.whl")
    assert "hpo_batch/py.typed" in zipfile.ZipFile(wheel).namelist()
    script = tmp_path / "study.py"
    script.write_text(documented_script() + "print(hb.__file__)\n")
    probes = []
    for place, source in ((tmp_path / "wheel", wheel), (tmp_path / "git", f"git+file://{repository}")):
        run(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-build-isolation",
            "--target",
            place,
            source,
        )
        environ = os.environ | {"PYTHONPATH": str(place)}
        assert str(place) in run(sys.executable, script, cwd=tmp_path, env=environ)
        stats = run(place / "bin" / "hpo-batch", "stats", "--format", "json", cwd=tmp_path, env=environ)
        probes.append(json.loads(stats))
    first, second = probes
    assert second["probes"] == first["probes"] > 0
    assert second["hits"] >= first["hits"] + 4
