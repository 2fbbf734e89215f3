"""Records in words, for the terminal and the dashboard. A tilde marks an estimate."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import compress
from typing import Any

from hpo_batch.records import ADMITTED, Breakdown
from hpo_batch.units import format_bytes

SHORT_SIGNATURE = 8
_MOST_SIZES = 3
# Hyperparameters that belong to one trial, and are in no signature.
_OF_ONE_TRIAL = re.compile(
    r"batch(?!.?norm)|(^|[^a-z])(bs|lr|seed|epochs?|momentum)($|[^a-z])|learning.?rate|decay", re.IGNORECASE
)
_OUTCOMES = {"fits": "fits", "oom": "out of memory", "kernel": "kernel error", "late_oom": "late OOM"}
TRIAL_OUTCOMES = {
    "fits": "fits",
    "shrunk": "shrunk",
    "split": "split",
    "checkpointed": "checkpointed",
    "too_big": "too big",
    "late_oom": "OOM in training",
    "device_busy": "GPU busy",
    "failed": "failed",
    "over_limit": "over the limit",
}


def printable(text: str) -> str:
    r"""Spell out what a terminal or a browser would obey.

    >>> printable("red\x1b[31m\n")
    'red\\x1b[31m\\n'
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def local_time(stamp: str | None, *, seconds: bool = False) -> str:
    form = "%Y-%m-%d %H:%M:%S" if seconds else "%Y-%m-%d %H:%M"
    return datetime.fromisoformat(stamp).astimezone().strftime(form) if stamp else ""


def title(model: Mapping[str, Any]) -> str:
    """A model's name or, for want of one, its class in brackets."""
    return model["name"] or f"({model['model_class']})"


def weights_in_words(model: Mapping[str, Any]) -> str:
    return f"{model['parameter_count']:,} weights"


def traits(models: Sequence[Mapping[str, Any]], *, with_weights: bool = False) -> list[list[str]]:
    """For each model that its title does not identify, the words that tell it from its namesakes."""
    namesakes = defaultdict(list)
    for model in models:
        namesakes[title(model)].append(model)
    found: dict[int, list[str]] = {}
    for same in namesakes.values():
        signatures = {model["signature"] for model in same}
        if len(signatures) > 1 or not same[0]["name"]:
            found.update(zip(map(id, same), _traits(same, with_weights), strict=True))
    return [found.get(id(model), []) for model in models]


def _traits(models: Sequence[Mapping[str, Any]], with_weights: bool) -> list[list[str]]:
    described = [
        [weights_in_words(one), one["model_class"], one["optimizer"], one["autocast"], one["sample_shapes"]]
        for one in models
    ]
    differs = [len(set(column)) > 1 for column in zip(*described, strict=True)]
    differs[0] &= with_weights
    found = [
        [*pairs(shaping(one["params"])), *filter(None, compress(words, differs))]
        for one, words in zip(models, described, strict=True)
    ]
    # A float seldom shapes the step, but it can. And a new release may give the same step a new signature.
    floats = [pairs(shaping(one["params"], floats=True)) for one in models]
    versions = [[f"version {one['version']}"] if one.get("version") else [] for one in models]
    for further in (floats, versions):
        alike = defaultdict(list)
        for one, words, more in zip(models, found, further, strict=True):
            alike[tuple(words)].append((one["signature"], tuple(more)))
        for words, more in zip(found, further, strict=True):
            if all(len(set(column)) > 1 for column in zip(*alike[tuple(words)], strict=True)):
                words += more
    return found


def shaping(params: Mapping[str, Any], *, floats: bool = False) -> dict[str, Any]:
    """The hyperparameters that may shape the step: those that are floats, or the others.

    >>> shaping({"width": 64, "batch_size": 32, "head_lr": 1, "dropout": 0.1, "batch_norm": True})
    {'width': 64, 'batch_norm': True}
    """
    return {
        name: value
        for name, value in params.items()
        if isinstance(value, float) == floats and not _OF_ONE_TRIAL.search(name)
    }


def short_device(device: str) -> str:
    """A GPU's name without its brand."""
    return device.removeprefix("NVIDIA ").removeprefix("GeForce ")


def batch_in_words(result: Mapping[str, Any]) -> str:
    """``max_batch``, with what its bound makes of it."""
    if result["max_batch"]:
        return f"at {'least' if result['bound'] == 'ceiling' else 'most'} {result['max_batch']}"
    return f"under {result['late_oom_batch']}" if result.get("late_oom_batch") else "none fits"


def caution(result: Mapping[str, Any]) -> str:
    """What else there is to know of a limit: OOMs in training, and a kernel that fails above it."""
    lowered = f"late OOM at {result['late_oom_batch']}" if result.get("late_oom_batch") else ""
    kernel = "kernel limit" if result["bound"] == "kernel" else ""
    return "; ".join(filter(None, [ooms_in_words(result.get("late_ooms", ())) or lowered, kernel]))


def ooms_in_words(ooms: Sequence[Mapping[str, Any]]) -> str:
    """The smallest sizes that ran out of memory in training.

    >>> ooms_in_words([{"batch_size": 64}, {"batch_size": 32}, {"batch_size": 64}])
    'late OOM at 32, 64'
    """
    sizes = sorted({oom["batch_size"] for oom in ooms if oom["batch_size"]})
    at = f" at {', '.join(map(str, sizes[:_MOST_SIZES]))}" if sizes else ""
    return f"late OOM{at}" if ooms else ""


def mode_in_words(observation: Mapping[str, Any]) -> str:
    """
    >>> mode_in_words({"mode": "train", "variant": "4 checkpointed, 5e1f"})
    'train, 4 checkpointed'
    """
    blocks = re.match(r"\d+ checkpointed", observation["variant"])
    return f"{observation['mode']}, {blocks[0]}" if blocks else str(observation["mode"])


def outcome_in_words(observation: Mapping[str, Any]) -> str:
    outcome = _OUTCOMES.get(observation["outcome"], observation["outcome"])
    return f"{outcome}{'' if observation['exact'] else ' (hint)'}"


def speed_in_words(gpu: Mapping[str, Any]) -> str:
    return f"~{gpu['samples_per_second']:,.1f}" if gpu["samples_per_second"] else ""


def efficient_in_words(size: int) -> str:
    return f"{size} is the smallest batch within 10% of the best speed."


def peak_in_words(observation: Mapping[str, Any]) -> str:
    """A step's peak. One that failed was cut short, so its peak is a lower bound."""
    if observation["outcome"] == "fits":
        return format_bytes(observation["peak_bytes"])
    return f">= {format_bytes(observation['peak_bytes'])}" if observation["peak_bytes"] else ""


def trial_in_words(record: Mapping[str, Any]) -> str:
    parts = [record["study"], None if record["trial"] is None else f"trial {record['trial']}"]
    return ", ".join(filter(None, parts))


def got_in_words(trial: Mapping[str, Any]) -> str:
    """The batch that a trial trained at; in micro-batches, as in ``4 x 64``."""
    size, micro_size = trial["batch_size"], trial["micro_batch_size"]
    if size and micro_size and micro_size < size:
        return f"{size} as {-(-size // micro_size)} x {'≤' if size % micro_size else ''}{micro_size}"
    return "nothing" if size == 0 else str(size or micro_size or "")


def end_in_words(trial: Mapping[str, Any]) -> str:
    """What a trial's outcome leaves unsaid: how it ended, and which trial it repeats."""
    words = [trial["state"] or ("not ended" if trial["checks"] else "")]
    if trial["outcome"] not in ADMITTED:  # the others say how it ended
        words = [trial["error"] if trial["outcome"] == "failed" else ""]
    if trial["retry_of"] is not None:
        words.append(f"retry of {trial['retry_of']}")
    return ", ".join(filter(None, words))


def training_in_words(trial: Mapping[str, Any]) -> str:
    if trial["trained_bytes"]:
        return f"trained in {format_bytes(trial['trained_bytes'])}"
    return f"stopped at {format_bytes(trial['reached_bytes'])}"


def need_in_words(trial: Mapping[str, Any]) -> str:
    """The probe's peak, or the estimate for a batch that was refused."""
    return (
        format_bytes(trial["peak_bytes"])
        if trial["peak_bytes"]
        else f"~{format_bytes(trial['asked_bytes'] or 0)}"
    )


def pairs(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={f'{v:.4g}' if isinstance(v, float) else v}" for key, v in values.items()]


def pairs_in_words(values: Mapping[str, Any]) -> str:
    """Names and values, as in ``lr=0.0001235 width=64``."""
    return " ".join(pairs(values))


def measured_peak(result: Mapping[str, Any]) -> str:
    """A result's peak. Where no size ran, it is an estimate of what the smallest needs."""
    if result["max_batch"]:
        return format_bytes(result["peak_bytes"])
    return "" if result.get("late_oom_batch") else f"~{format_bytes(result['peak_bytes'])}"


def device_in_words(model: Mapping[str, Any]) -> str:
    capacity = capacity_in_words(model)
    return f"{model['device']} ({capacity})" if capacity else str(model["device"])


def model_in_words(model: Mapping[str, Any]) -> dict[str, str | None]:
    return {
        "model": f"{model['model_class']}, {weights_in_words(model)}",
        "optimizer": model["optimizer"],
        "autocast": model["autocast"],
        "sample": model["sample_shapes"],
        "environment": pairs_in_words(model["settings"]),
    }


def limit_in_words(result: Mapping[str, Any]) -> dict[str, object]:
    notes = ", ".join(filter(None, ["measured" if result["max_batch"] else "", caution(result)]))
    peak = measured_peak(result)
    return {
        "max batch": batch_in_words(result) + (f" ({notes})" if notes else ""),
        "eval batch": result["eval_batch"],
        "larger sizes": result["message"],
        "peak": peak,
        "breakdown": peak and str(Breakdown(**result["breakdown"])),
    }


def result_in_words(result: Mapping[str, Any], model: Mapping[str, Any]) -> dict[str, object]:
    return limit_in_words(result) | {
        "asked as": None if result["name"] == model["name"] else title(result),
        "study": trial_in_words(result),
        "hyperparameters": pairs_in_words(result["params"]),
        "asked by": f"{result['user']} on {result['host']}",
        "when": f"{local_time(result['created_at'])}, with hpo-batch {result['version']}",
    }


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.1f} s"


def capacity_in_words(gpu: Mapping[str, Any]) -> str:
    return format_bytes(gpu["capacity_bytes"]) if gpu["capacity_bytes"] else ""


def gpu_peak_in_words(gpu: Mapping[str, Any]) -> str:
    """The peak on a GPU: an estimate, or an upper bound if it was a larger size that ran."""
    size, peak = gpu["measured_batch"], format_bytes(gpu["peak_bytes"])
    if size is None:
        return f"~{peak}"
    return f"<= {peak}" if size > gpu["batch_size"] else peak


def fits_caveats(gpus: Sequence[Mapping[str, Any]]) -> list[str]:
    bases, caveats = {gpu["basis"] for gpu in gpus}, []
    if len({gpu["signature"] for gpu in gpus}) > 1:
        caveats.append("The signatures differ, as GPUs make them do. A change to the step would, too.")
    if any(gpu["late_ooms"] for gpu in gpus):
        caveats.append("A late OOM is a trial that passed its probe, and then ran out of memory in training.")
    if "hint" in bases:
        caveats.append("A hint really ran, but its trace was inexact, so your step may differ from it.")
    if "estimated" in bases:
        caveats.append("An estimate (~) never ran on that GPU at this size. Probe before relying on it.")
    return caveats


def basis_in_words(gpu: Mapping[str, Any]) -> str:
    basis = f"estimated from {short_device(gpu['source'])}"
    if gpu["measured_batch"]:
        basis = f"{gpu['basis']} at {gpu['measured_batch']}"
    return f"{basis}, but {ooms_in_words(gpu['late_ooms'])}" if gpu["late_ooms"] else basis
