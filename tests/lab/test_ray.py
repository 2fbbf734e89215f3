import json
import os
import subprocess
import sys

import pytest

from hpo_batch.errors import UsageError
from hpo_batch.integrations.ray import resources
from hpo_batch.units import MIB
from tests import null_gpu
from tests.lab import isolated
from tests.optimize.helpers import workload


def test_on_real_ray_each_trial_gets_its_own_share_and_a_refusal_is_a_prune(tmp_path):
    if cause := null_gpu.missing() or ("" if isolated.is_possible() else "no network namespace can be made"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Ray is left out: {cause}")
    environ = null_gpu.environment(tmp_path, gpu="T4", mib=4096)
    environ.pop("HPO_BATCH_DEVICE", None)
    command = isolated.command(sys.executable, "-m", "tests.lab.ray_study", tmp_path)
    subprocess.run(command, env=environ, check=True, timeout=280)

    found = json.loads((tmp_path / "found.json").read_text())
    assert not found["errors"] and not found["driver_has_a_gpu"]
    assert found["states"][:3] == ["COMPLETE", "COMPLETE", "PRUNED"] and found["states"][3] != "FAIL"
    assert found["outcomes"][3] == "too_big"
    assert found["trained"].keys() == {"64", "1500"}
    for share, peak_bytes in found["trained"].values():
        assert (
            (400 * MIB + peak_bytes) / (4096 * MIB) < share < (1000 * MIB + 1.4 * peak_bytes) / (4096 * MIB)
        )


def test_a_named_gpu_needs_no_cluster():
    def share(gpu, **config):
        return resources(lambda config: workload(), "size", gpu=gpu)(config)["gpu"]

    assert share("A100-80GB", size=4096) < 0.1 < share("T4", size=4096) < share("T4", size=60000) == 1
    with pytest.raises(UsageError, match="no 'size'"):
        share("T4", batch=1)
