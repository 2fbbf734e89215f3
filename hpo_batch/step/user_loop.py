"""The short loader of worst-case batches on which a loop runs, and how the user's own loop is ended."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from hpo_batch.data.containers import copy_to
from hpo_batch.device.failures import classify
from hpo_batch.errors import Error, InvalidWorkload, tolerating
from hpo_batch.patching import UnsavedHook, patched_in_this_thread
from hpo_batch.records import Failure
from hpo_batch.sandbox.refusals import raise_if_refused
from hpo_batch.step.fixed_draws import Quantile, fixed_draws
from hpo_batch.step.parallel import models_in

logger = logging.getLogger(__name__)

# What `len(loader)` says where the data is a function or a stream: more than any probe takes.
_BATCHES_WITHOUT_A_LENGTH = 1000
# Before its first batch and after its last, a loop may validate or update. So many calls show its needs.
_MOST_CALLS_WITHOUT_A_BATCH = 16


class _EndOfLoop(BaseException):
    """Ends the user's loop. It is no `Exception`, so that the loop's own handlers let it through."""


@dataclass(frozen=True)
class Step:
    """One turn of a loop.

    Attributes:
        quantile: Where its random choices fall. None leaves them to chance.
        is_optional: The real loop may never take this step (a short last batch, say), so it may raise.
        ends_epoch: It has no batch, and stands for what the loop does between two epochs.
        errors: The kinds of error that it was allowed to raise, and did.
    """

    batch: Any
    quantile: Quantile = None
    is_optional: bool = False
    ends_epoch: bool = False
    errors: list[type[Exception]] = field(default_factory=list)

    @contextmanager
    def tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise_if_refused(error)
            if not (self.is_optional and _is_ordinary(error)):
                raise
            self.errors.append(type(error))
            logger.debug("An optional step raised %r", error)


class ShortLoader:
    """A few steps that look like the user's loader: its `len`, `batch_size` and `dataset` are the real ones'.

    Args:
        sample_count: The length of the data set, if it has one.
        end_step: Called after each step.

    Attributes:
        is_followed_to_the_end: False if the user's function raised after its last batch.
        is_ended_from_outside: Whether it was still at work after its last batch: on another epoch, perhaps.
        has_raised_at_the_end: Whether it raised there.
        last_epoch_steps: How many batches it has taken since it last began an epoch.
    """

    def __init__(
        self, steps: Iterable[Step], batch_size: int, sample_count: int | None, end_step: Callable[[], None]
    ) -> None:
        self.batch_size = batch_size
        self.dataset = _Dataset(sample_count or batch_size * _BATCHES_WITHOUT_A_LENGTH)
        self.sampler = self.batch_sampler = _Sampler(len(self.dataset))
        self.is_followed_to_the_end = True
        self.is_ended_from_outside = self.has_raised_at_the_end = self._may_stop = False
        self._steps, self._end_step = iter(steps), end_step
        self._current: Step | None = None
        self._draws = ExitStack()
        self._batch_device = torch.device("cpu")
        self._taken = self.last_epoch_steps = 0
        self._is_finished = False

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        if self._is_finished:
            raise _EndOfLoop
        return self._epoch()

    def steps(self) -> Iterator[Step]:
        """For our own loop."""
        while step := self._advance():
            yield step

    def drive(
        self, name: str, run_epoch: Callable[[], object], model: nn.Module, device: torch.device
    ) -> None:
        """Call the user's function, which iterates over this loader, until it has taken every step.

        A loop does not move batches that its loader has moved, as Accelerate's does. So one that raises at a
        first batch on the host gets it on the device. If that is no better, it raises its first error again.
        """
        other_devices = [] if device == self._batch_device else [device, self._batch_device]
        with (
            _schedules_without_an_end(),
            _averages_past_their_first_update(),
            closing(self._draws),
            self._ending_endless_loops(model),
            self._short_loaders_between_epochs(),
        ):
            while not self._is_finished:
                taken = self._taken
                try:
                    run_epoch()
                except _EndOfLoop:
                    self.is_ended_from_outside = True
                    logger.debug("%s was ended from outside", name)
                except Exception as error:
                    raise_if_refused(error)
                    if other_devices and self._taken == 1 and self._current and _is_ordinary(error):
                        logger.debug("%s raised %r at a batch on %s", name, error, self._batch_device)
                        self._steps = chain([self._current], self._steps)
                        self._current, self._taken, self._batch_device = None, 0, other_devices.pop(0)
                        continue
                    self._excuse(error)
                if (
                    self._is_between_epochs
                ):  # whether there is another step decides whether it is called again
                    step = self._advance()
                    self._steps = chain([step] if step else [], self._steps)
                    self._current = None
                elif taken == self._taken and self._may_stop:  # our jump has taken it to its last step
                    return
                elif taken == self._taken and not self._is_finished:
                    raise InvalidWorkload(
                        f"{name} took no batch from the loader that it was given, so there is nothing to "
                        "measure. It must iterate over that argument, not over a loader of its own."
                    )

    @property
    def _is_between_epochs(self) -> bool:
        return self._current is not None and self._current.ends_epoch

    def _epoch(self) -> Iterator[Any]:
        for index in range(len(self)):
            step = self._advance()
            if step and step.ends_epoch and not index:  # the last epoch has just ended by itself
                step = self._advance()
            if step is None or step.ends_epoch:
                return
            self.last_epoch_steps = index + 1
            self._draws.enter_context(nullcontext() if step.quantile is None else fixed_draws(step.quantile))
            yield copy_to(step.batch, self._batch_device)

    def _advance(self) -> Step | None:
        self._draws.close()
        if self._current:
            self._current = None
            self._end_step()
        self._current = next(self._steps, None)
        self._is_finished = self._current is None
        self._taken += not self._is_finished
        self._may_stop |= self._current is not None and self._current.is_optional
        return self._current

    def _excuse(self, error: Exception) -> None:
        """Our repeated batches may upset an epoch's metrics, and our fixed draws a step. Else it is a bug."""
        step = self._current
        is_our_doing = step is not None and (step.is_optional or step.quantile is not None)
        if not _is_ordinary(error) or not (self._is_finished or is_our_doing):
            raise error
        self.is_followed_to_the_end = not self._is_finished
        self.has_raised_at_the_end = self._is_finished
        if step:
            step.errors.append(type(error))
        logger.debug("The loop raised %r, which says nothing about memory", error)

    def _short_loaders_between_epochs(self) -> AbstractContextManager[None]:
        """A loop with several epochs validates between them, on a loader of its own."""
        iterate = DataLoader.__iter__

        def iterate_briefly(loader: DataLoader[Any]) -> Iterator[Any]:
            return islice(iterate(loader), 2) if self._is_between_epochs else iterate(loader)

        return patched_in_this_thread(DataLoader, "__iter__", iterate_briefly)

    @contextmanager
    def _ending_endless_loops(self, model: nn.Module) -> Iterator[None]:
        """`itertools.cycle(loader)` never comes back to the loader, and a loop may use another loader."""
        thread, calls = threading.get_ident(), Counter[object]()

        def count(called: object, *_: object) -> None:
            is_outside = (
                self._is_finished
                or self._is_between_epochs
                or (not self._taken and isinstance(called, Optimizer))
            )
            if is_outside and threading.get_ident() == thread:
                calls[called, self._taken] += 1
                if calls[called, self._taken] > _MOST_CALLS_WITHOUT_A_BATCH:
                    raise _EndOfLoop

        with register_optimizer_step_pre_hook(count), ExitStack() as stack:
            for part in models_in(model):
                if not isinstance(part, nn.TransformerEncoderLayer):  # a hook would take it off its fast path
                    stack.enter_context(nn.Module.register_forward_pre_hook(part, UnsavedHook(count)))
            yield


@dataclass(frozen=True)
class _Sized:
    _length: int

    def __len__(self) -> int:
        return self._length


class _Dataset(_Sized):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"While the loop is probed, loader.dataset has only a length. Read {name!r} from the data set "
            "itself, or pass it to the function."
        )


class _Sampler(_Sized):
    def set_epoch(self, epoch: int) -> None:
        """The worst-case batches are the same in every epoch."""


@contextmanager
def _schedules_without_an_end() -> Iterator[None]:
    """A probe may take more steps than a schedule has. No learning rate changes what a step allocates."""
    step = LRScheduler.step

    def step_if_possible(*args: Any, **kwargs: Any) -> None:
        with tolerating(ValueError, IndexError, doing="stepping a schedule past its end"):
            step(*args, **kwargs)

    with (
        patched_in_this_thread(LRScheduler, "step", step_if_possible),
        patched_in_this_thread(ReduceLROnPlateau, "step", lambda *args, **kwargs: None),  # it reads the loss
    ):
        yield


@contextmanager
def _averages_past_their_first_update() -> Iterator[None]:
    """An `AveragedModel` only copies until its count says otherwise, and a trace cannot read that buffer."""
    update = AveragedModel.update_parameters

    def update_as_later(average: AveragedModel, model: nn.Module) -> None:
        average.n_averaged = torch.tensor(1, device="cpu")
        update(average, model)

    with patched_in_this_thread(AveragedModel, "update_parameters", update_as_later):
        yield


def _is_ordinary(error: Exception) -> bool:
    return not isinstance(error, Error) and classify(error) is Failure.OTHER
