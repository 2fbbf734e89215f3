"""Probing's share of the trials of `make demo`, from an empty store and with no fork server yet."""

import subprocess
import sys
import tempfile

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        options = ["--device", "cpu", "--store", f"{folder}/store.db", *sys.argv[1:]]
        subprocess.run([sys.executable, "-m", "studies.digits", *options], check=True)
    print("target: at most 8% of the trials' time")
