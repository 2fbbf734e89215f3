"""The image is not built here. These tests check what can be checked with no engine."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text()


def compose_config(**variables):
    program = shutil.which("docker-compose")
    if not program:
        leave = pytest.fail if os.environ.get("CI") else pytest.skip
        leave("The compose file is left out: docker-compose is not installed")
    command = [program, "--env-file", os.devnull, "-f", "docker/compose.yaml", "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_compose_has_no_password_of_its_own():
    refusal = compose_config()
    assert refusal.returncode != 0
    assert "set POSTGRES_PASSWORD" in refusal.stderr


def test_compose_builds_from_files_that_exist_and_publishes_on_loopback_alone():
    run = compose_config(POSTGRES_PASSWORD="from the test")
    assert run.returncode == 0, run.stderr
    services = json.loads(run.stdout)["services"]

    for name in ("create", "worker", "web"):
        build = services[name]["build"]
        assert Path(build["context"], build["dockerfile"]).read_text() == DOCKERFILE
        assert Path(build["context"]) == ROOT
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", [])] == [
        "127.0.0.1"
    ]
    assert services["worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    lock_folder = Path(re.search(r"HPO_BATCH_LOCK_DIR=(\S+)", DOCKERFILE)[1])
    assert lock_folder.is_relative_to(services["worker"]["volumes"][0]["target"])
    # One container mounts the volume before the workers do.
    assert services["create"]["volumes"] == services["worker"]["volumes"]
    assert "create" in services["worker"]["depends_on"]


@pytest.mark.parametrize(
    ("cuda", "asked"),
    [
        ("", "torch>=2.8,<2.11"),
        ("13", "torch>=2.11"),
        ("cu130", "torch>=2.11"),
        ("12.6", "torch>=2.8 --index-url https://download.pytorch.org/whl/cu126"),
        ("11.8", None),
    ],
)
def test_the_build_argument_chooses_torch(cuda, asked):
    services = json.loads(compose_config(POSTGRES_PASSWORD="x", TORCH_CUDA=cuda).stdout)["services"]
    step = re.search(r"^ARG TORCH_CUDA.*?^RUN (.*?esac)", DOCKERFILE, re.M | re.S)[1]
    command = ["/bin/sh", "-c", f'pip() {{ shift; echo "$@"; }}; {step}']
    run = subprocess.run(command, env=services["worker"]["build"]["args"], capture_output=True, text=True)
    assert (run.returncode, run.stdout.strip()) == ((0, asked) if asked else (1, ""))


def test_the_image_copies_what_exists_and_does_not_run_as_root():
    copied = [
        name for line in re.findall(r"^COPY (?:--\S+ )?(.*) \S+$", DOCKERFILE, re.M) for name in line.split()
    ]
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    assert sorted(copied) == sorted(allowed)
    assert all((ROOT / name).exists() for name in copied)

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"/src\[(.*?)]", DOCKERFILE)[1].split(",")) <= set(extras)
    assert int(re.findall(r"^USER (\d+)", DOCKERFILE, re.M)[-1]) > 0
