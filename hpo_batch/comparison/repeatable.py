"""Run a step so that a sample's result depends neither on chance nor on rounding to half precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from hpo_batch._torch.compat import TorchDispatchMode, argument_names
from hpo_batch.data.containers import tensors_of
from hpo_batch.patching import patched_in_this_thread
from hpo_batch.rng import seed_generators
from hpo_batch.step.fixed_draws import fixed_draws

_HALF_PRECISION = (torch.float16, torch.bfloat16)
# Steps of the golden ratio spread evenly from 0 to 1. The first keeps a path that is dropped half the time.
_FIRST_QUANTILE, _QUANTILE_STEP = 0.4, 0.6180339887


class SameDraws(TorchDispatchMode):
    """Switches dropout off, and gives every sample the same random numbers, wherever it is in its batch.

    A seed cannot do that: a sample's draws would depend on how many samples come before it.

    Attributes:
        has_half_precision: Whether any operation has given a result in 16 bits.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.has_half_precision = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names, kwargs = argument_names(op), kwargs or {}
        name = op.__name__.partition(".")[0]
        # Fused attention and recurrent kernels take their dropout as an argument, also in backward.
        off = {"dropout_p": 0.0, "dropout": 0.0} | ({"p": 0.0} if name == "native_dropout" else {})
        off |= {"scale": 1.0} if name == "native_dropout_backward" else {}
        args = [off.get(key, value) for key, value in zip(names, args, strict=False)] if names else args
        result = op(*args, **{key: off.get(key, value) for key, value in kwargs.items()})
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and isinstance(result, torch.Tensor):
            fixed = _fixed(name, dict(zip(names, args, strict=False)) | kwargs, result)
            result = result if fixed is None else result.copy_(fixed)
        if not self.has_half_precision:
            self.has_half_precision = any(part.dtype in _HALF_PRECISION for part in tensors_of(result))
        return result


@contextmanager
def repeatable(draws: SameDraws, seed: int, *, autocasts: bool) -> Iterator[None]:
    """Around one pass. Draws that cannot be made the same for all samples follow the seed."""
    enable: Any = torch.set_autocast_enabled

    def disable(*arguments: Any) -> None:
        enable(*arguments[:-1], False)

    seed_generators(seed)
    with ExitStack() as stack:
        if not autocasts:  # also in a `with torch.autocast(...)` of the user's or the trainer's
            stack.enter_context(patched_in_this_thread(torch, "set_autocast_enabled", disable))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # A checkpointed block runs again in the backward pass, and must meet this thread's patches there.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(fixed_draws(_FIRST_QUANTILE))
        stack.enter_context(draws)
        yield


def _fixed(name: str, given: dict[str, Any], drawn: torch.Tensor) -> Any:
    """What stands for a draw: it varies along the last axis only, unless that is the only one.

    It is None for a distribution that is not known here.
    """
    count = drawn.shape[-1] if drawn.ndim > 1 else 1
    quantiles = (torch.arange(count, device=drawn.device) * _QUANTILE_STEP + _FIRST_QUANTILE) % 1
    quantiles = quantiles.clamp(0.01, 0.99).reshape(drawn.shape[-1:] if drawn.ndim > 1 else ())
    match name.removesuffix("_like").removesuffix("_"):
        case "bernoulli" if name == "bernoulli_" and not isinstance(given.get("p"), torch.Tensor):
            return torch.ones_like(quantiles)  # the mask of dropout
        case "bernoulli":
            return quantiles < given.get("p", given["self"])
        case "rand" | "uniform":
            return given.get("from", 0) + quantiles * (given.get("to", 1) - given.get("from", 0))
        case "randn" | "normal":
            return given.get("mean", 0) + given.get("std", 1) * 2**0.5 * torch.erfinv(2 * quantiles - 1)
        case "randint":
            return (given.get("low", 0) + quantiles * (given["high"] - given.get("low", 0))).floor()
        case "exponential":
            return -quantiles.log() / given.get("lambd", 1)
        case "randperm":  # Mixup's partners: each sample gets itself
            return torch.arange(len(drawn), device=drawn.device)
        case "multinomial" if given["num_samples"] <= given["self"].shape[-1]:
            return given["self"].topk(given["num_samples"]).indices
    return None
