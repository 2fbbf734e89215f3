import math
import os
import re
import subprocess
import sys


def test_the_study_runs_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    study = ["--nproc-per-node", "2", "-m", "studies.with_torchrun", "--short", "--fsdp"]
    on_loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}

    done = subprocess.run([*torchrun, *study], env=on_loopback, capture_output=True, text=True, timeout=280)

    assert done.returncode == 0 and "HpoBatchWarning" not in done.stderr, done.stderr
    assert done.stdout.count("\ntrial ") == 2 and " split " in done.stdout
    assert float(re.search(r"Best trial: .* loss (\S+)", done.stdout)[1]) < 0.95 * math.log(10)
