"""Records in words, for the terminal and the dashboard. A tilde marks an estimate."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from hpo_batch.records import Breakdown
from hpo_batch.units import format_bytes

SHORT_SIGNATURE = 8
_OUTCOMES = {"fits": "fits", "oom": "out of memory", "kernel": "kernel error", "late_oom": "late OOM"}


def printable(text: str) -> str:
    r"""Spell out what a terminal would obey.

    >>> printable("red\x1b[31m\n")
    'red\\x1b[31m\\n'
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def local_time(stamp: str | None) -> str:
    return f"{datetime.fromisoformat(stamp).astimezone():%Y-%m-%d %H:%M}" if stamp else ""


def title(model: Mapping[str, Any]) -> str:
    """A model's name or, for want of one, its class in brackets."""
    return model["name"] or f"({model['model_class']})"


def short_device(device: str) -> str:
    """A GPU's name without its brand."""
    return device.removeprefix("NVIDIA ").removeprefix("GeForce ")


def batch_in_words(result: Mapping[str, Any]) -> str:
    """``max_batch``, with what its bound makes of it."""
    if result["max_batch"]:
        return f"at {'least' if result['bound'] == 'ceiling' else 'most'} {result['max_batch']}"
    return f"under {result['late_oom_batch']}" if result.get("late_oom_batch") else "none fits"


def caution(result: Mapping[str, Any]) -> str:
    """Why a limit is lower than the memory of a probe's steps would have it."""
    if result.get("late_oom_batch"):
        return f"late OOM at {result['late_oom_batch']}"
    return "kernel limit" if result["bound"] == "kernel" else ""


def outcome_in_words(observation: Mapping[str, Any]) -> str:
    outcome = _OUTCOMES.get(observation["outcome"], observation["outcome"])
    return f"{outcome}{'' if observation['exact'] else ' (hint)'}"


def peak_in_words(observation: Mapping[str, Any]) -> str:
    """A step's peak. One that failed was cut short, so its peak is a lower bound."""
    if observation["outcome"] == "fits":
        return format_bytes(observation["peak_bytes"])
    return f">= {format_bytes(observation['peak_bytes'])}" if observation["peak_bytes"] else ""


def trial_in_words(record: Mapping[str, Any]) -> str:
    parts = [record["study"], None if record["trial"] is None else f"trial {record['trial']}"]
    return ", ".join(filter(None, parts))


def pairs_in_words(pairs: Mapping[str, Any]) -> str:
    """Names and values, as in ``lr=0.0001235 width=64``."""
    return " ".join(f"{key}={f'{v:.4g}' if isinstance(v, float) else v}" for key, v in pairs.items())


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
        "model": f"{model['model_class']}, {model['parameter_count']:,} parameters",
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
        "parameters": pairs_in_words(result["params"]),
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


def basis_in_words(gpu: Mapping[str, Any]) -> str:
    if gpu["measured_batch"]:
        return f"{gpu['basis']} at {gpu['measured_batch']}"
    return f"estimated from {short_device(gpu['source'])}"
