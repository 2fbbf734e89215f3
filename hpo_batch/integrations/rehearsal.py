"""What the integrations' steps have in common: a framework's own update, driven by the probe's plain loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hpo_batch.errors import UsageError


def device_of(model: object) -> torch.device:
    if not isinstance(model, nn.Module):  # an optimizer function is first offered the parameters
        raise TypeError("This optimizer function takes the model.")
    return next(model.parameters()).device


def own_precision(device: torch.device) -> torch.autocast:
    """The probe autocasts the whole loss. A framework autocasts its own part of it, in its own way."""
    return torch.autocast(device.type, enabled=False)


def driven_by(
    optimizer: Optimizer, *, step: Callable[[], object], zero_grad: Callable[[], object]
) -> Optimizer:
    """The same groups and state, with the framework's whole update in place of the two methods."""
    handle = object.__new__(type(optimizer))
    vars(handle).update(vars(optimizer), step=step, zero_grad=zero_grad)
    return handle


def require_started(stage: Any) -> None:
    if stage is None:
        raise UsageError(
            "This workload describes a trainer's step for the probe, and does not train. In place of "
            "plan.backward, call the integration's check(), and then start the trainer as usual."
        )
