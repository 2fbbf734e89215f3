"""Records in words, as the terminal and the page both put them. A tilde marks an estimate."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from hpo_batch.records import Breakdown
from hpo_batch.units import format_bytes

SHORT_SIGNATURE = 8
_OUTCOMES = {"fits": "fits", "oom": "out of memory", "kernel": "kernel error", "late_oom": "late OOM"}


def local_time(stamp: str) -> str:
    return f"{datetime.fromisoformat(stamp).astimezone():%Y-%m-%d %H:%M}"


def title(model: Mapping[str, Any]) -> str:
    """A model's name or, for want of one, its class in brackets."""
    return model["name"] or f"({model['model_class']})"


def short_device(device: str) -> str:
    """
    >>> short_device("NVIDIA GeForce RTX 4090")
    'RTX 4090'
    """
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
    """A step that failed was cut short, so its peak is only a lower bound."""
    if observation["outcome"] == "fits":
        return format_bytes(observation["peak_bytes"])
    return f">= {format_bytes(observation['peak_bytes'])}" if observation["peak_bytes"] else ""


def trial_in_words(record: Mapping[str, Any]) -> str:
    parts = [record["study"], None if record["trial"] is None else f"trial {record['trial']}"]
    return ", ".join(filter(None, parts))


def pairs_in_words(pairs: Mapping[str, Any]) -> str:
    """
    >>> pairs_in_words({"lr": 0.000123456, "width": 64})
    'lr=0.0001235 width=64'
    """
    return " ".join(f"{key}={f'{v:.4g}' if isinstance(v, float) else v}" for key, v in pairs.items())


def measured_peak(result: Mapping[str, Any]) -> str:
    """Where no size ran, ``peak_bytes`` is only what the smallest would need."""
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
    """
    >>> duration(4.26), duration(5400)
    ('4.3 s', '1.5 h')
    """
    unit, length = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 60 else ("s", 1)
    return f"{seconds / length:.1f} {unit}"


def capacity_in_words(card: Mapping[str, Any]) -> str:
    return format_bytes(card["capacity_bytes"]) if card["capacity_bytes"] else ""


def card_peak_in_words(card: Mapping[str, Any]) -> str:
    """A run at a larger size gives only an upper bound."""
    size = card["measured_batch"]
    sign = "~" if size is None else "<= " if size > card["batch_size"] else ""
    return sign + format_bytes(card["peak_bytes"])


def basis_in_words(card: Mapping[str, Any]) -> str:
    if card["measured_batch"]:
        return f"{card['basis']} at {card['measured_batch']}"
    return f"estimated from {short_device(card['source'])}"
