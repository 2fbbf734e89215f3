"""`hb.estimate` against what a real H100 allocated. It needs no GPU.

python -m benchmarks.estimate_h100 [case ...]

The measurements are in `tests/recordings/h100/`. The case `layers` is 220 single recurrent layers.
"""

import argparse
import statistics
import sys
from importlib import import_module

from tests.gpu.h100 import layer_errors, measured, peak_errors
from tests.workloads.h100 import CASES

MOST_ERROR = 0.05
# In other versions their attention takes another kernel.
MEASURED_ON = {"t5_small": ("transformers", "5.17"), "llama_fp32": ("torch", "2.11")}


def is_installed(package, version):
    return import_module(package).__version__.startswith(f"{version}.")


def summary(errors):
    median, near = statistics.median(map(abs, errors)), sum(abs(error) <= MOST_ERROR for error in errors)
    extremes = f"from {min(errors):+.1%} to {max(errors):+.1%}"
    return f"median {median:.1%}, {extremes}; {near} of {len(errors)} within 5%"


def compare_layers():
    rows = measured("recurrent_layers")
    for name, is_held_out in (("that the rules come from", False), ("held out", True)):
        errors = [layer_errors(row) for number, row in enumerate(rows) if (number % 4 == 3) == is_held_out]
        for mode, found in zip(("training", "inference"), zip(*errors, strict=True), strict=True):
            print(f"Layers {name}, {mode}: {summary(found)}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = ["layers", *CASES]
    parser.add_argument("cases", nargs="*", metavar="case", help=f"default: all of {', '.join(known)}")
    cases, errors = parser.parse_args().cases or known, []
    if unknown := set(cases) - set(known):
        parser.error(f"there is no case {min(unknown)!r}. Choose among {', '.join(known)}.")
    for case in cases:
        if case == "layers":
            compare_layers()
            continue
        found = peak_errors(case)
        figures = "".join(f"{error:+8.1%} at {size:<6}" for size, error in found.items())
        if case in MEASURED_ON and not is_installed(*MEASURED_ON[case]):
            figures += "  not judged: measured on {} {}".format(*MEASURED_ON[case])
        else:
            errors += found.values()
        print(f"{case:24}{figures}", flush=True)
    if errors:
        print(f"allocated_at: {summary(errors)}.")
    return any(abs(error) > MOST_ERROR for error in errors)


if __name__ == "__main__":
    sys.exit(main())
