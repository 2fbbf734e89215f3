"""`hb.estimate` against peaks that other people measured on real GPUs. It needs torchvision and transformers.

python -m benchmarks.estimate_published FOLDER [table ...]

The folder holds xmem_cnn.csv, xmem_transformers.csv and fms_llm.csv. docs/benchmarks.md says where they come
from. xMem's figure is what the allocator reserved, and FMS Acceleration's is `max_memory_allocated`.
"""

import argparse
import csv
import statistics
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import hpo_batch as hb
from hpo_batch.units import MIB
from tests.workloads.cuda import classify, features, tokens

IMAGE = (3, 86, 86)
LORA_RANK = 16
LARGEST_LLM_BATCH = 8


@dataclass(frozen=True)
class Comparison:
    """One row of a table beside our estimate. `measured_mib` is None where the run went out of memory."""

    name: str
    batch: int
    max_batch: int
    ours_mib: float
    measured_mib: float | None
    xmem_mib: float | None = None

    @property
    def is_right(self):
        return (self.batch <= self.max_batch) == (self.measured_mib is not None)


def convnet(row):
    import torchvision

    model = partial(getattr(torchvision.models, row["model"]), num_classes=int(row["classes"]))
    return {"model": model, "data": partial(features, IMAGE), "loss": classify}


def small_transformer(name):
    import transformers

    if name == "t5-small":
        # When the table was measured, T5 had no fused attention.
        config = transformers.T5Config(decoder_start_token_id=0, attn_implementation="eager")
        return transformers.T5ForConditionalGeneration(config)
    if name == "gpt-neo-125m":
        sizes = {"hidden_size": 768, "num_layers": 12, "num_heads": 12}
        config = transformers.GPTNeoConfig(attention_types=[[["global", "local"], 6]], **sizes)
        return transformers.GPTNeoForCausalLM(config)
    options = {
        "cerebras-gpt-111m": {"n_layer": 10, "n_positions": 2048, "activation_function": "gelu"}
        | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    }
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**options[name]))


def transformer(row):
    def step(model, batch, optimizer):
        optimizer.zero_grad()
        # Their loop's variable keeps the last outputs alive through the next forward.
        model.outputs = model(batch[0], attention_mask=torch.ones_like(batch[0]), labels=batch[0])
        model.outputs.loss.backward()
        optimizer.step()

    return {
        "model": partial(small_transformer, row["model"]),
        "data": partial(tokens, int(row["seq"])),
        "step": step,
    }


def xmem_table(describe, rows):
    guesses = {}
    for row in rows:
        key = tuple(row.get(column) for column in ("model", "classes", "seq", "optimizer", "capacity_mib"))
        if key not in guesses:
            optimizer = partial(getattr(torch.optim, row["optimizer"]), lr=1e-3)
            work = hb.Workload(**describe(row), optimizer=optimizer)
            guesses[key] = hb.estimate(work, budget=int(row["capacity_mib"]) * MIB)
        guess, batch = guesses[key], int(row["batch"])
        measured_mib = None if row["oom"] == "1" else float(row["measured_mib"])
        name, ours_mib = f"{row['model']} {row['optimizer']}", guess.bytes_at(batch) / MIB
        yield Comparison(name, batch, guess.max_batch, ours_mib, measured_mib, float(row["xmem_mib"]))


class Lora(nn.Module):
    """A frozen layer with an adapter in float32."""

    def __init__(self, frozen):
        super().__init__()
        self.frozen, self.dropout = frozen, nn.Dropout(0.1)
        self.down = nn.Linear(frozen.in_features, LORA_RANK, bias=False)
        self.up = nn.Linear(LORA_RANK, frozen.out_features, bias=False)

    def forward(self, inputs):
        return (self.frozen(inputs) + self.up(self.down(self.dropout(inputs.float())))).to(inputs.dtype)


def flash_attention(module, query, key, value, mask, dropout=0.0, **_):
    """Packed sequences need no mask, and without one torch picks its own flash attention."""
    options = {"dropout_p": dropout, "is_causal": True, "enable_gqa": True}
    return functional.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2), None


def shifted_loss(dtype, logits, labels, *_, **__):
    """As in transformers 4.48.1, which the table's runs used. Later versions shift the labels instead."""
    logits = logits.to(dtype)
    shifted = logits[..., :-1, :].contiguous()
    return functional.cross_entropy(shifted.flatten(0, 1), labels[..., 1:].flatten())


def llm(name, tuning):
    import transformers

    santacoder = {"vocab_size": 49280, "n_positions": 2048, "n_embd": 2048, "n_layer": 24, "n_head": 16}
    llama = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config = {
        "gpt_bigcode-santacoder": partial(transformers.GPTBigCodeConfig, **santacoder),
        "Mistral-7B-v0.1": transformers.MistralConfig,
        "Mixtral-8x7B-Instruct-v0.1": transformers.MixtralConfig,
        "Llama-2-70b-hf": partial(
            transformers.LlamaConfig, num_attention_heads=64, num_key_value_heads=8, **llama
        ),
    }[name](use_cache=False)
    transformers.AttentionInterface.register("packed", flash_attention)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation="packed"
    )
    # GPTBigCode then had a loss of its own, which left the logits in bfloat16.
    model.loss_function = partial(shifted_loss, torch.bfloat16 if "bigcode" in name else torch.float32)
    model.gradient_checkpointing_enable()
    if tuning == "lora":
        for layer in model.requires_grad_(False).model.layers:
            for projection in ("q_proj", "k_proj", "v_proj", "o_proj"):
                setattr(layer.self_attn, projection, Lora(getattr(layer.self_attn, projection)))
    return model


def llm_step(model, batch, optimizer):
    model(batch[0], labels=batch[0]).loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def is_decoder_layer(module):
    return type(module).__name__.endswith(("DecoderLayer", "GPTBigCodeBlock"))


@cache
def llm_estimate(name, tuning, length, gpus):
    """On several GPUs the table's runs used FSDP1, and ours is `fully_shard` over the same layers."""
    work = hb.Workload(
        partial(llm, name, tuning),
        partial(tokens, length),
        step=llm_step,
        optimizer=torch.optim.AdamW,
        parallel=hb.FSDP(gpus, wrap=is_decoder_layer) if gpus > 1 else None,
    )
    return hb.estimate(work, "A100-80GB", "100%", up_to=LARGEST_LLM_BATCH // gpus)


def fms_table(gpus, rows):
    for row in (row for row in rows if int(row["gpus"]) == gpus):
        guess, batch = llm_estimate(row["model"], row["tuning"], int(row["seq"]), gpus), int(row["batch"])
        measured_mib = None if row["oom"] == "1" else int(row["peak_allocated_bytes"]) / MIB
        name = f"{row['model']} {row['tuning']}"
        yield Comparison(name, batch, guess.max_batch, guess.allocated_at(batch) / MIB, measured_mib)


TABLES = {
    "xmem_cnn": partial(xmem_table, convnet),
    "xmem_transformers": partial(xmem_table, transformer),
    "fms_llm": partial(fms_table, 1),
    "fms_llm:fsdp": partial(fms_table, 2),
}


def report(comparisons):
    ours, theirs, verdicts = [], [], []
    print(f"{'workload':34}{'batch':>6}{'max_batch':>10}{'ours':>8}{'measured':>9}{'error':>8}")
    for row in comparisons:
        verdicts.append(row.is_right)
        measured = f"{'OOM':>9}"
        if row.measured_mib:
            ours.append(row.ours_mib / row.measured_mib - 1)
            measured = f"{row.measured_mib:9.0f}{ours[-1]:+8.1%}"
            if row.xmem_mib:
                theirs.append(row.xmem_mib / row.measured_mib - 1)
        verdict = "" if row.is_right else "  wrong verdict"
        print(
            f"{row.name:34}{row.batch:6}{row.max_batch:10}{row.ours_mib:8.0f}{measured}{verdict}", flush=True
        )
    for name, errors in (("Our", ours), ("xMem's", theirs)):
        if errors:
            median = statistics.median(map(abs, errors))
            print(f"{name} median error is {median:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}.")
    print(f"Fit or OOM is right on {sum(verdicts)} of {len(verdicts)}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", metavar="table", help=f"default: all of {', '.join(TABLES)}")
    arguments = parser.parse_args()
    paths = {name: arguments.folder / f"{name.partition(':')[0]}.csv" for name in arguments.tables or TABLES}
    for name, path in paths.items():
        if name not in TABLES:
            parser.error(f"there is no table {name!r}. Choose among {', '.join(TABLES)}.")
        if not path.is_file():
            parser.error(f"{path} is missing. docs/benchmarks.md says where the measurements come from.")
    for name, path in paths.items():
        print(f"\n{name}, in MiB")
        report(TABLES[name](list(csv.DictReader(path.read_text().splitlines()))))


if __name__ == "__main__":
    main()
