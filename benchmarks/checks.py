"""Seconds for a miss and a hit on a null H100 with 16 GiB, beside an earlier commit in the same run.

    python -m benchmarks.checks [--beside 9ad9676] [MODEL...]

On a real GPU most of a probe's time is the host's, and that is the part which the null GPU shows. Each
version runs in a new process, which first probes a small model so that imports are not counted.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import hpo_batch as hb

ROOT = Path(__file__).parent.parent
REPEATS = 3


def images(size):
    return torch.zeros(size, 3, 224, 224), torch.zeros(size, dtype=torch.int64)


def tokens(size):
    return torch.ones(size, 256, dtype=torch.int64), torch.zeros(size, dtype=torch.int64)


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def workload(name):
    import torchvision.models as vision
    import transformers as hf

    sgd, adamw = partial(torch.optim.SGD, lr=1e-3, momentum=0.9), partial(torch.optim.AdamW, lr=1e-5)
    if name == "resnet50":
        return hb.Workload(vision.resnet50(), images, loss=classify, optimizer=sgd)
    if name == "mobilenet_v3":
        return hb.Workload(vision.mobilenet_v3_large(), images, loss=classify, optimizer=adamw)
    if name == "gpt2":
        model, labels, dtype = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False)), 0, torch.bfloat16
    else:
        model, labels, dtype = hf.BertForSequenceClassification(hf.BertConfig()), 1, torch.float16

    def loss(model, batch):
        return model(batch[0], labels=batch[labels]).loss

    return hb.Workload(model, tokens, loss=loss, optimizer=adamw, autocast=dtype)


def timed(prober, work):
    start = time.perf_counter()
    limit = prober.probe(work)
    return time.perf_counter() - start, limit


def measure(names):
    """Prints one line of JSON for each model."""
    works = {name: workload(name) for name in names}
    small = hb.Workload(
        torch.nn.Conv2d(3, 4, 3), images, loss=lambda m, b: m(b[0]).mean(), optimizer=torch.optim.AdamW
    )
    hb.Prober().probe(small, up_to=4)
    for name, work in works.items():
        miss_s, miss = timed(hb.Prober(), work)
        hits = [timed(hb.Prober(), work) for _ in range(REPEATS)]
        assert miss.attempts and not any(hit.attempts for _, hit in hits)
        print(json.dumps([name, miss.max_batch, miss_s, statistics.median(s for s, _ in hits)]), flush=True)


def on_null_gpu(checkout, names):
    from tests import null_gpu

    with tempfile.TemporaryDirectory() as folder:
        env = null_gpu.environment(folder, gpu="H100", mib=16384) | {"PYTHONPATH": str(checkout)}
        lines = subprocess.check_output([sys.executable, __file__, "--measure", *names], env=env, text=True)
    return [json.loads(line) for line in lines.splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50", "gpt2", "bert", "mobilenet_v3"])
    parser.add_argument("--beside", default="9ad9676")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        warnings.simplefilter("ignore")
        return measure(arguments.names)
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", arguments.beside, "hpo_batch"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        rows = zip(on_null_gpu(earlier, arguments.names), on_null_gpu(ROOT, arguments.names), strict=True)
    print(
        f"{'':14}{'batch':>14}{'miss, s':>22}{'hit, s':>22}   (at {arguments.beside}, now, and times as fast)"
    )
    for (name, *then), (_, *now) in rows:
        seconds = "".join(f"{a:10.2f}{b:6.2f}{a / b:6.1f}" for a, b in zip(then[1:], now[1:], strict=True))
        print(f"{name:14}{then[0]:8}{now[0]:6}{seconds}")
    return None


if __name__ == "__main__":
    main()
