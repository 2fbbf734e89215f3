"""What becomes of a study whose objective holds more than its workload describes?

    python -m tests.null_gpu --mib 8192 python -m benchmarks.undescribed [KIND...]

Each study tries the same 40 points, of which most ask for more than fits, and runs their retries too.
A point's true limit is found by bisection with the objective's own loop, on the whole GPU. "Later" trials are
those after the first ten points whose true limit is below what they asked for. `catch` catches the OOM and
prunes. `largest` is `guard` with the largest points first, so that no small one shows the difference before
an OOM does. Its later trials are all but the first two. On another release, the rows show that one's `guard`.
"""

import statistics
import sys
import tempfile
import warnings

import optuna

from hpo_batch.errors import HpoBatchWarning
from tests.workloads.undescribed import KINDS, run_study


def main(kinds):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", HpoBatchWarning)
    print(f"{'undescribed':24} {'':7} OOMs  lost  later trials' share of the true limit")
    for kind in kinds:
        for method in ("catch", "guard", "largest"):
            with tempfile.TemporaryDirectory() as folder:
                ooms, lost, shares = run_study(kind, method, f"{folder}/store.db")
            reach = f"least {min(shares):.2f}, median {statistics.median(shares):.2f}" if shares else ""
            print(f"{kind:24} {method:7} {ooms:4} {lost:5}  {reach}", flush=True)


if __name__ == "__main__":
    main([kind for kind in KINDS if any(word in kind for word in sys.argv[1:] or [""])])
