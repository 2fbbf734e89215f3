"""Run a command on the null GPU."""

import argparse
import subprocess
import sys
import tempfile

from tests import null_gpu


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.null_gpu", description=__doc__, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--gpu", choices=null_gpu.GPUS, help=f"default: {null_gpu.DEFAULT_GPU}")
    parser.add_argument(
        "--mib", help="each GPU's capacity, or one for each: 8192,4096 (default: the model's)"
    )
    parser.add_argument("--count", type=int, help="the number of GPUs (default: 1)")
    parser.add_argument("--folder", help="commands with one folder share GPUs, a store and locks")
    parser.add_argument("command", nargs=argparse.REMAINDER, default=[])
    settings = vars(parser.parse_args())
    if not (command := settings.pop("command")):
        parser.error("give a command, such as: python script.py")
    if reason := null_gpu.missing():
        sys.exit(f"The null GPU needs {reason}.")
    with tempfile.TemporaryDirectory(prefix="null-gpu-") as scratch:
        return subprocess.call(command, env=null_gpu.environment(**{"folder": scratch} | settings))


if __name__ == "__main__":
    sys.exit(main())
