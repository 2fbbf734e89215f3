"""Each option of `hb.explain` beside a probe of the workload that was really changed, on the null GPU.

python -m benchmarks.explain [--gpu A100] [--budget 4GiB] [model ...]

A change is made as a user would make it, and where the option's code is whole, by running that code. The
option `gpu` is probed on a null GPU with that GPU's capacity and kernels. The null GPU is not a GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

import hpo_batch as hb
from hpo_batch.memory.gpus import find_gpu
from hpo_batch.units import MIB
from tests import null_gpu

MOST_ERROR = 0.05


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 3, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=8192, num_key_value_heads=2, use_cache=False, **sizes)
    work = hb.Workload(
        lambda: LlamaForCausalLM(config),
        lambda size: torch.randint(8192, (size, 128)),
        loss=lambda model, tokens: model(tokens, labels=tokens).loss,
        optimizer=torch.optim.AdamW,
    )
    return work, LlamaDecoderLayer


def vit():
    from torchvision.models.vision_transformer import EncoderBlock, VisionTransformer

    return images(partial(VisionTransformer, 64, 8, 4, 12, 768, 3072, num_classes=100)), EncoderBlock


def resnet():
    from torchvision.models.resnet import BasicBlock, resnet18

    return images(partial(resnet18, num_classes=100), side=128), BasicBlock


def images(model, side=64):
    return hb.Workload(
        model,
        lambda size: (torch.randn(size, 3, side, side), torch.randint(100, (size,))),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        optimizer=torch.optim.AdamW,
    )


MODELS = {"llama": llama, "vit": vit, "resnet": resnet}
# Each is near the limit of the default budget.
BATCH_SIZES = {"llama": 64, "vit": 256, "resnet": 512}


def accumulating(work, count):
    """A loop of the user's own, which makes one update of `count` batches."""

    def train(model, loader, optimizer):
        for index, batch in enumerate(loader):
            batch = batch.cuda() if torch.is_tensor(batch) else [part.cuda() for part in batch]
            (work.loss(model, batch) / count).backward()
            if (index + 1) % count == 0:
                optimizer.step()
                optimizer.zero_grad()

    return replace(work, loss=None, train=train)


def with_code(build, code):
    exec(code, {"model": (model := build())})
    return model


def probed(name, work, block, option, prober):
    """The limit once the option's change is made."""
    if option.change == "gpu":
        return probe_on(option.gpu, name)
    if option.change == "accumulation":
        count = int(option.summary.split(", ")[1].split()[0])
        return count * prober.probe(accumulating(work, count)).max_batch
    if option.change == "bf16":
        work = replace(work, autocast=torch.bfloat16)
    elif option.change == "checkpointing":
        work = replace(work, model=partial(with_code, work.model, option.code))
    elif option.change == "fused_optimizer":
        work = replace(work, optimizer=partial(work.optimizer, fused=True))
    else:
        work = replace(work, parallel=hb.FSDP(option.world_size, wrap=block))
    return prober.probe(work).max_batch


def probe_on(name, model):
    """In a process of its own, on an idle null GPU like the catalogue's."""
    gpu = find_gpu(name)
    settings = {"cc": gpu.capability[0] * 10 + gpu.capability[1], "sms": gpu.multiprocessors}
    with tempfile.TemporaryDirectory() as folder:
        variables = null_gpu.environment(folder, name=gpu.name, mib=gpu.capacity_bytes // MIB, **settings)
        command = [sys.executable, "-m", __spec__.name, "--only-probe", model]
        return json.loads(subprocess.check_output(command, env=variables))


def compare(names, budget):
    errors = []
    print(f"{'model':8}{'change':44}{'explain':>8}{'probe':>8}{'error':>8}")
    for name in names:
        (work, block), started = MODELS[name](), time.perf_counter()
        found = hb.explain(work, BATCH_SIZES[name], budget=budget)
        seconds, prober = time.perf_counter() - started, hb.Prober(budget=budget)
        for option in (None, *found.options):
            change, predicted = option.summary if option else "none", (option or found).max_batch
            measured = probed(name, work, block, option, prober) if option else prober.probe(work).max_batch
            errors.append(predicted / measured - 1)
            print(f"{name:8}{change:44}{predicted:8}{measured:8}{errors[-1]:+8.1%}", flush=True)
        print(f"{name:8}explain took {seconds:.0f} s, and left out {dict(found.left_out) or 'nothing'}.")
    print(f"{sum(abs(e) <= MOST_ERROR for e in errors)} of {len(errors)} are within {MOST_ERROR:.0%}.")
    return max(map(abs, errors)) <= MOST_ERROR


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", choices=null_gpu.GPUS, default="A100")
    parser.add_argument("--budget", default="4GiB")
    parser.add_argument("--only-probe", choices=MODELS, help=argparse.SUPPRESS)
    parser.add_argument("models", nargs="*", metavar="model", help=f"default: all of {', '.join(MODELS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)!r}. Choose among {', '.join(MODELS)}.")
    if arguments.only_probe:
        return print(hb.Prober().probe(MODELS[arguments.only_probe]()[0]).max_batch)
    if null_gpu.active():
        return not compare(arguments.models or MODELS, arguments.budget)
    if reason := null_gpu.missing():
        parser.error(f"the null GPU needs {reason}.")
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.call(sys.orig_argv, env=null_gpu.environment(folder, arguments.gpu))


if __name__ == "__main__":
    sys.exit(main())
