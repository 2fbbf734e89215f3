"""Do three epochs with validation run at our sizes on CUDA, and how near the true limit are those sizes?

    python -m tests.null_gpu --mib 8192 python -m benchmarks.cuda_safety [NAME...]

Each workload is probed under the default budget. The loop then runs on the whole GPU at the sizes given, with
validation first and with validation only between epochs. Its true limit is the largest size, in steps of 1%
down from 125% of ours, at which both runs end under a cap of `limit.budget_bytes`.
"""

import logging
import statistics
import sys
import warnings
from dataclasses import dataclass
from functools import partial

import hpo_batch as hb
from benchmarks import cuda_loops
from benchmarks.cuda_loops import clear_gpu, runs
from tests import null_gpu
from tests.workloads.cuda import CASES

LIGHTNING = ("mlp_bf16", "resnet_fp32", "encoder_bf16", "gpt2_fp16")
TRAINER = ("bert_fp32", "gpt2_bf16", "llama_fp16")
# A trainer is asked for this many times what a plain loop's estimate allows, and so has to shrink.
TOO_LARGE = 1.5
LARGEST_SHARE_TRIED = 125


@dataclass
class Row:
    name: str
    size: int
    eval_size: int
    attempts: int
    ooms: int
    true_limit: int

    def __str__(self):
        return (
            f"{self.name:26} {self.size:6} {self.eval_size:6} {self.true_limit:6} "
            f"{self.size / self.true_limit:6.3f} {self.attempts:8} {self.ooms:4}"
        )


def workload(case):
    options = {
        "loss": case.loss,
        "evaluate": case.loss,
        "optimizer": case.optimizer,
        "autocast": case.autocast,
    }
    return hb.Workload(case.model, case.data, **options)


def on_empty_gpu(loop, *arguments, cap_bytes=None):
    clear_gpu()
    return runs(loop, *arguments, cap_bytes=cap_bytes)


def true_limit(loop, case, size, eval_size, cap_bytes):
    for other in dict.fromkeys(size * percent // 100 for percent in range(LARGEST_SHARE_TRIED, 0, -1)):
        sizes = other, min(eval_size, other)
        if all(on_empty_gpu(loop, case, *sizes, first, cap_bytes=cap_bytes) for first in (False, True)):
            return other
    raise AssertionError(f"{case.name} runs at no size")


def judge_plain(case):
    clear_gpu()
    limit = hb.Prober().probe(workload(case))
    sizes = limit.max_batch, limit.eval_batch
    ooms = sum(not on_empty_gpu(cuda_loops.plain, case, *sizes, first) for first in (False, True))
    most = true_limit(cuda_loops.plain, case, *sizes, limit.budget_bytes)
    return Row(case.name, *sizes, len(limit.attempts), ooms, most)


def judge_trainer(label, loop, check, case):
    plans = []

    def shrink(*arguments):
        plans.append(check(None, *arguments, too_big="shrink"))

    asked = int(hb.estimate(workload(case), budget="7GiB").max_batch * TOO_LARGE)
    ooms = sum(not on_empty_gpu(loop, case, asked, asked, first, shrink) for first in (False, True))
    plan = plans[0]
    sizes = plan.batch_size, plan.eval_batch_size
    most = true_limit(loop, case, *sizes, plan.limit.budget_bytes)
    return Row(f"{case.name} ({label})", *sizes, len(plan.limit.attempts), ooms, most)


def judge_lightning(case):
    from hpo_batch.integrations.lightning import check

    return judge_trainer("Lightning", cuda_loops.with_lightning, check, case)


def judge_transformers(case):
    from hpo_batch.integrations.transformers import check

    return judge_trainer("Trainer", cuda_loops.with_trainer, check, case)


def main(names):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    jobs = {name: partial(judge_plain, case) for name, case in CASES.items()}
    jobs |= {f"lightning_{name}": partial(judge_lightning, CASES[name]) for name in LIGHTNING}
    jobs |= {f"trainer_{name}": partial(judge_transformers, CASES[name]) for name in TRAINER}
    print("On the null GPU, which is not a GPU." if null_gpu.active() else "On a real GPU.")
    print(f"{'workload':26} {'batch':>6} {'eval':>6} {'true':>6} {'share':>6} {'attempts':>8} {'OOMs':>4}")
    rows = []
    for name in names or jobs:
        rows.append(jobs[name]())
        print(rows[-1], flush=True)
    shares, attempts = [row.size / row.true_limit for row in rows], [row.attempts for row in rows]
    print(f"OOMs: {sum(row.ooms for row in rows)} in {2 * len(rows)} runs of {len(rows)} workloads")
    print(f"batch over the true limit: least {min(shares):.3f}, median {statistics.median(shares):.3f}")
    print(f"eval over batch: least {min(row.eval_size / row.size for row in rows):.2f}")
    print(f"real attempts: median {statistics.median(attempts):g}, most {max(attempts)}")


if __name__ == "__main__":
    main(sys.argv[1:])
