"""The interface of a trainer's adapter, and the one flow that admits a trial through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sized
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NoReturn, cast

import torch
from optuna.trial import BaseTrial
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from hpo_batch.data.combined import CombinedSource
from hpo_batch.data.samplers import batch_sampler_of, longest_batch
from hpo_batch.device.cpu import Cpu
from hpo_batch.errors import Error, UsageError, warn
from hpo_batch.integrations.patches import Patches
from hpo_batch.probe.actions import RunComparison
from hpo_batch.probe.plan import Plan
from hpo_batch.probe.prober import Prober, checked_prober
from hpo_batch.probe.worker import open_worker
from hpo_batch.records import Candidate, Comparison
from hpo_batch.step.accumulation import split_batch
from hpo_batch.step.checkpointing import undo_checkpointing
from hpo_batch.step.first_steps import LONGEST_TRAINING
from hpo_batch.step.gradient_sync import Turn, turns_of
from hpo_batch.step.workload import Workload
from hpo_batch.study.check import TooBig, check_with_validation, remedies_of
from hpo_batch.units import positive_int

# From a batch to its micro-batches, each with what to multiply its loss by.
MicroBatches = Callable[[Any], list[Turn]]


class Adapter(ABC):
    """One trainer, as :func:`admit` needs it. Each change is made through `patches`, which can undo it."""

    def __init__(self, trainer: Any, device: torch.device) -> None:
        self.trainer, self.device = trainer, device
        self.validation_advice = ""  # what else helps, where validation does not fit
        self.not_lowered: list[str] = []  # those of `other_evaluations` that keep their batch size

    @abstractmethod
    def workloads(self, too_big: TooBig = "prune", **options: Any) -> list[Workload]:
        """The trainer's own step, once for each validation loader or, if it has none, once.

        Their loaders have the user's batch sizes. It raises if the step does not allow `too_big`.
        """

    @abstractmethod
    def set_batch_size(self, patches: Patches, size: int) -> None:
        """Train on batches of at most this size, with the learning rates that the user has planned."""

    @abstractmethod
    def set_eval_batch_size(self, patches: Patches, size: int) -> None:
        """Validate on smaller batches."""

    @abstractmethod
    def split_batches(self, patches: Patches, micro_batches: MicroBatches) -> None:
        """Accumulate each batch's gradient over its micro-batches, unseen by the trainer's counters."""

    @abstractmethod
    def checkpoint_blocks(self, patches: Patches, count: int) -> None:
        """Checkpoint so many blocks of a model that the trainer builds anew. The check did so in its own."""

    @abstractmethod
    def evaluation_loops(self) -> list[tuple[object, str]]:
        """The methods that run an epoch without training, each as its owner and name."""

    def other_evaluations(self) -> dict[str, Workload]:
        """By name, the other steps that are lowered with validation, each on validation's data."""
        return {}

    def can_offload_predictions(self) -> bool:
        """Whether the trainer collects its predictions on the device, and could do so on the host."""
        return False

    def offload_predictions(self, patches: Patches) -> None:
        """Have it do so."""
        raise NotImplementedError

    def follow(self, patches: Patches, plan: Plan, eval_size: int) -> None:
        """Set the trainer to train as planned, and to validate at `eval_size` unless that is 0."""
        if plan.accumulation_steps > 1:
            self.split_batches(patches, partial(_micro_batches, plan, self.device))
        if plan.checkpointed_blocks:
            self.checkpoint_blocks(patches, plan.checkpointed_blocks)
        self.set_batch_size(patches, plan.batch_size)
        if eval_size:
            self.set_eval_batch_size(patches, eval_size)
        if self.device.type == "cuda":
            for owner, name in self.evaluation_loops():
                patches.wrap(owner, name, _with_empty_cache)

    def workload(self, **options: Any) -> Workload:
        first, *others = self.workloads(**options)
        if others:
            warn(
                f"A workload holds the first of the {len(others) + 1} validation sets. check() measures all."
            )
        return first


def admit(
    trial: BaseTrial | None, adapter: Adapter, too_big: TooBig, prober: Prober | None, **options: Any
) -> Plan:
    """Check the trainer's step, and set the trainer to follow the plan. `options` are the workload's."""
    prober, patches = prober_for(adapter.device, prober), Patches.reset(adapter.trainer)
    too_big = remedies_of(too_big) or "prune"
    check = partial(_check_all, trial, adapter, too_big, prober, options)
    can_offload = too_big != "prune" and adapter.can_offload_predictions()
    plan, wanted_eval = check(can_offload)
    # A validation batch of half the size costs less time than copying each batch's predictions to the host.
    is_far_off = (plan.eval_batch_size or 0) < wanted_eval / 2
    if is_far_off and can_offload:
        adapter.offload_predictions(patches)
        plan, wanted_eval = check(False)
    # The workload may hold a copy of the model on the GPU, which must not outlive the check.
    kept = {name: getattr(plan._work, name) for name in ("weight", "split", "multiple_of", "parallel")}
    plan = replace(plan, _work=Workload(_refuse, _refuse, loss=_refuse, optimizer=_refuse, **kept))
    eval_size = 0
    if (most := plan.eval_batch_size) is not None and most < wanted_eval:
        if most and too_big != "prune":
            eval_size = most
            _compare_other_evaluations(adapter, prober, most)
        else:
            fix = f"Give it a batch size of {most} or less." if most else "Not even one sample does."
            fix += adapter.validation_advice
            warn(f"Training fits, but validation at batch {wanted_eval} does not. {fix}")
    adapter.follow(patches, plan, eval_size)
    return plan


def _compare_other_evaluations(adapter: Adapter, prober: Prober, size: int) -> None:
    """Like validation, they are lowered only if that leaves their results alone. The trial has the GPU."""
    for name, work in adapter.other_evaluations().items():
        with open_worker(work, Cpu(), inline=prober._inline, timeout_s=prober._timeout_s) as worker:
            found = worker.run(RunComparison("validation", Candidate(1, 0, size), 0))
        if isinstance(found, Comparison) and found.difference:
            adapter.not_lowered.append(name)
            warn(
                f"Validation is lowered to batch {size}, but trainer.{name} is not, since its result depends "
                f"on the batch size: {found.difference}. If it runs out of memory, give its loader that size."
            )


def step_options(weight: Any, split: Any, multiple_of: int, name: str | None) -> dict[str, Any]:
    """The arguments that an integration passes on to its workloads."""
    multiple_of = positive_int(multiple_of, "multiple_of")
    return {"weight": weight, "split": split, "multiple_of": multiple_of, "name": name}


def _check_all(
    trial: BaseTrial | None,
    adapter: Adapter,
    too_big: TooBig,
    prober: Prober,
    options: dict[str, Any],
    can_offload: bool,
) -> tuple[Plan, int]:
    """A plan that holds for every validation set, and the validation size that it was asked for."""

    def check(work: Workload, most: int = 0) -> tuple[int, int, Plan]:
        wanted = 0 if work.eval_data is None else batch_size_of(work.eval_data)
        plan = check_with_validation(
            trial,
            work,
            batch_size_of(work.data),
            too_big,
            prober,
            trainer_eval_size=wanted,
            most_eval=most,
            can_make_room_for_validation=can_offload,
        )
        return plan.eval_batch_size or 0, wanted, plan

    works = adapter.workloads(too_big, **options)
    undo_checkpointing(cast(nn.Module, works[0].model))  # a trainer follows its latest check alone
    answers = list(map(check, works))
    least = min((size for size, wanted, _ in answers if size < wanted), default=0)
    if least and len(works) > 1 and too_big != "prune":
        # A trainer has one validation size, so the sets that fit are lowered too, and must allow that.
        answers = [
            check(work, least) if answer[1] > least else answer
            for work, answer in zip(works, answers, strict=True)
        ]
    plan = min((plan for _, _, plan in answers), key=lambda plan: plan.micro_batch_size)
    lowered = [(size, wanted) for size, wanted, _ in answers if size < wanted]
    size, wanted = min(lowered) if lowered else max((size, wanted) for size, wanted, _ in answers)
    blocks = max(plan.checkpointed_blocks for _, _, plan in answers)
    return replace(plan, eval_batch_size=size if wanted else None, checkpointed_blocks=blocks), wanted


def batch_size_of(loader: DataLoader[Any] | CombinedSource) -> int:
    """For a batch sampler, that of its longest batch, at which the probe runs the very batches it makes."""
    if isinstance(loader, CombinedSource):
        return max(loader.sizes)
    return loader.batch_size or longest_batch(batch_sampler_of(loader), loader.dataset)


def most_updates(max_steps: int, batches: int, batch_size: int | None, too_big: TooBig) -> int:
    """A stage that begins after so many is never reached. `batches` counts all epochs; 0 is unknown."""
    if max_steps > 0:
        return max_steps
    return batches * ((batch_size or 1) if "shrink" in too_big else 1) or LONGEST_TRAINING


def can_be_measured(validation: object) -> bool:
    """Whether a validation loader has batches, and the probe can choose their size. If it cannot, warn."""
    if not isinstance(validation, DataLoader) or validation.batch_sampler is None:
        warn(
            f"Validation is not measured: its {type(validation).__name__} makes batches in a way of its own. "
            "Give the trainer a DataLoader with a batch size, or lower the budget by what validation needs."
        )
        return False
    return not isinstance(validation.dataset, Sized) or len(validation) > 0


def prober_for(device: torch.device, prober: Prober | None) -> Prober:
    """A prober for the device that the trainer trains on."""
    ours = Prober(device=device)
    prober = ours if prober is None else checked_prober(prober)._for_trainer_on(ours.device)
    if prober.device != ours.device:
        raise UsageError(
            f"The trainer trains on {ours.device}, and the prober probes {prober.device}. "
            f'Pass hb.Prober(device="{ours.device}"), or move the trainer.'
        )
    return prober


def _micro_batches(plan: Plan, device: torch.device, batch: Any) -> list[Turn]:
    chunks = split_batch(plan._work, batch, plan.micro_batch_size)
    return turns_of(plan._work, chunks, device, is_summed=plan._is_summed)


def _with_empty_cache(loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Empty the cache, or one phase's lasting tensors would pin segments that the other has cached."""
    torch.cuda.empty_cache()
    result = loop(*args, **kwargs)
    torch.cuda.empty_cache()
    return result


class FrameworkStep:
    """A framework's own step, cut into the parts that a workload has. It is sent to the worker."""

    _device: torch.device | None = None

    @property
    def device(self) -> torch.device:
        return self._device or _refuse()

    def attach(self, model: object) -> None:
        if not isinstance(model, nn.Module):  # an optimizer function is first offered the parameters
            raise TypeError("This optimizer function takes the model.")
        self._device = next(model.parameters()).device

    def without_autocast(self) -> torch.autocast:
        """The probe autocasts the whole loss. A framework autocasts its own part of it, in its own way."""
        return torch.autocast(self.device.type, enabled=False)


def _refuse(*_: object) -> NoReturn:
    raise UsageError(
        "This workload describes a trainer's step for the probe, and does not train. In place of "
        "plan.backward, call the integration's check(), and then start the trainer as usual."
    )


def switch_to_training(optimizer: Optimizer) -> None:
    """A schedule-free optimizer has modes, as a module has."""
    if callable(train := getattr(optimizer, "train", None)):
        train()


def with_methods(optimizer: Optimizer, **methods: Callable[[], object]) -> Optimizer:
    """The same groups and state, with the framework's whole update in place of `step` and `zero_grad`."""
    handle = object.__new__(type(optimizer))
    vars(handle).update(vars(optimizer), **methods)
    return handle


class MissingExtra(Error, ImportError):
    """An integration was imported without its framework."""


def require(extra: str, *packages: str, oldest: tuple[int, int] | None = None) -> None:
    """Name the extra to install, unless any one of the packages is there."""
    needs = f"hpo_batch.integrations.{extra} needs {packages[0]}"
    fix = f"Run: pip install 'hpo-batch[{extra}]'"
    found = next(filter(find_spec, packages), None)
    if found is None:
        raise MissingExtra(f"{needs}, which is not installed. {fix}")
    if oldest and tuple(map(int, (version := import_module(found).__version__).split(".")[:2])) < oldest:
        raise MissingExtra(f"{needs} {oldest[0]}.{oldest[1]} or later, and {version} is installed. {fix}")
