"""The ranks that check together. Whatever happens to one of them, the others hear of it."""

import os
import re
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from optuna import TrialPruned

from hpo_batch._torch.distributed import collective_counts, timeout_of
from hpo_batch.device.failures import headline
from hpo_batch.errors import DeviceBusy, DoesNotFit, Error
from hpo_batch.study import internals

Result = TypeVar("Result")

_HEARTBEAT_S = 0.5
# How long a rank that has failed waits to tell the others, which may be waiting for it in a collective.
PATIENCE_S = 20.0
# A rank that never comes shows as a timeout of the store, before gloo's transport has anything to say.
_NETWORK_ERROR = re.compile(r"gloo/transport/|connectFullMesh")
_IS_SHARED = "_hpo_batch_is_shared"
_OUT_OF_STEP = "The ranks are out of step in their collectives, so the study cannot go on. Start it again."

# For each of the user's groups, ours. It must go with theirs, since it keeps their store's port open.
_own_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_one_exchange_at_a_time = threading.Lock()


class RankFailed(Error):
    """Another rank raised an error of its own, died or did not come."""


class LateOom(RankFailed):
    """A guarded training ran out of memory. Ranks get it only if all can go on to the next trial."""

    cause: Any

    def of(self, cause: Any) -> "LateOom":
        self.cause = cause
        return self


class PrunedWithRanks(TrialPruned, DoesNotFit):
    """For a rank that has no trial, beside one that has."""


class Ranks:
    """The members of a process group.

    They talk through a gloo group of our own. NCCL would need GPU memory and does not notice that a rank has
    died, and in the user's group a failed rank's message would meet another's gradients.
    """

    def __init__(self, group: Any) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.is_world = self.size == dist.get_world_size()
        self._users_group = dist.group.WORLD if self.is_world else group
        self._has_left = False

    @classmethod
    def of(cls, trial: object, is_parallel: bool) -> "Ranks | None":
        """None unless the caller has said that all ranks come, since a script may check on rank 0 alone."""
        group = internals.group_of(trial)
        if group is None and is_parallel and is_a_rank():
            group = dist.group.WORLD
        return None if group is None or group.size() == 1 else cls(group)

    @classmethod
    def of_traceback(cls, error: BaseException) -> "Ranks | None":
        """For an objective that failed before its check: its trial's ranks, or all that checked before."""
        values = (v for frame, _ in traceback.walk_tb(error.__traceback__) for v in frame.f_locals.values())
        trial = next((value for value in values if internals.group_of(value) is not None), None)
        return cls.of(trial, is_a_rank() and dist.group.WORLD in _own_groups)

    def each(self, function: Callable[[], Result]) -> list[Result]:
        """Every rank's result, however long one takes. If the function raises on any, this raises on all."""
        result: Any = None
        error: Exception | None = None
        gathered: list[Any] = [None] * self.size
        try:
            with _one_exchange_at_a_time:
                with _heartbeat(group := self._group()):
                    try:
                        result = function()
                    except Exception as raised:
                        error = raised
                if error is not None:
                    result = _to_send(_stopping(error) if self._has_left else error, self.rank)
                counts = collective_counts(but=group)
                dist.all_gather_object(gathered, (result, counts), group)
        except RuntimeError as lost:
            _raise_shared(_lost(lost) if error is None or _severity(error) == 0 else _stopping(error))
        try:
            _raise_worst(error, gathered)
        finally:
            del error  # or its traceback would hold this frame, and the model with it
        return [result for result, _ in gathered]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on the others at their next exchange, or at its end."""
        try:
            yield
        except Exception as error:
            self.raise_on_all(error)
        self.each(lambda: None)

    def raise_on_all(self, error: Exception) -> NoReturn:
        if _IS_SHARED in vars(error):
            raise error
        if isinstance(error, TrialPruned):  # the others are on their way, if slowly
            self.each(partial(_raise_shared, error))
        raised: list[Exception] = []

        def tell() -> None:
            try:
                self.each(partial(_raise_shared, error))
            except Exception as agreed:
                raised.append(agreed)

        thread = threading.Thread(target=tell, name="hpo_batch failure", daemon=True)
        thread.start()
        thread.join(PATIENCE_S)
        self._has_left = thread.is_alive()
        _raise_shared(_stopping(error) if self._has_left else raised.pop())

    def _group(self) -> Any:
        theirs = self._users_group
        if theirs not in _own_groups:
            ranks, timeout = dist.get_process_group_ranks(theirs), timeout_of(theirs)
            try:
                _own_groups[theirs] = dist.new_group(
                    ranks, timeout=timeout, backend="gloo", use_local_synchronization=not self.is_world
                )
            except RuntimeError as error:
                if not _NETWORK_ERROR.search(str(error)):
                    raise
                _raise_shared(_unreachable(error))
        return _own_groups[theirs]


def is_a_rank() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@contextmanager
def together(trial: object, is_parallel: bool) -> Iterator[Ranks | None]:
    ranks = Ranks.of(trial, is_parallel)
    with ranks.together() if ranks else nullcontext():
        yield ranks


@contextmanager
def _heartbeat(group: Any) -> Iterator[None]:
    """Ranks at work say so, and the group's timeout ends only the wait for one that never came."""
    is_done, flag = threading.Event(), torch.zeros(1, dtype=torch.int64, device="cpu")
    errors: list[RuntimeError] = []

    def beat() -> None:
        try:
            while flag.item() < group.size():
                flag.fill_(is_done.wait(_HEARTBEAT_S))
                group.allreduce([flag]).wait()
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=beat, name="hpo_batch heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
    thread.join()
    if errors:
        raise errors.pop()


def _raise_worst(own: Exception | None, gathered: list[tuple[Any, dict[str, int]]]) -> None:
    """All ranks raise errors of one kind, so a guard on each does the same."""
    errors = [result for result, _ in gathered if isinstance(result, Exception)]
    if not errors:
        return
    worst = max([*([] if own is None else [own]), *errors], key=_severity)
    counts = {pair for _, by_group in gathered for pair in by_group.items()}
    _raise_shared(worst if len(counts) == len(dict(counts)) else _stopping(worst))


def _severity(error: Exception) -> int:
    kinds = (TrialPruned, LateOom, DeviceBusy, Exception)
    return next(index for index, kind in enumerate(kinds) if isinstance(error, kind))


def _stopping(error: Exception) -> Exception:
    """The error, in a form that no guard recovers from."""
    return RankFailed(f"{error} {_OUT_OF_STEP}") if isinstance(error, LateOom | DeviceBusy) else error


def _to_send(error: Exception, rank: int) -> Exception:
    """The user's own errors may not pickle."""
    if isinstance(error, TrialPruned):
        return PrunedWithRanks(str(error))
    if not isinstance(error, Error):
        return RankFailed(f"Rank {rank}: {type(error).__name__}: {error}")
    sent = type(error)(f"Rank {rank}: {error}")
    vars(sent).update(vars(error))
    return sent


def _unreachable(error: RuntimeError) -> RankFailed:
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    failed = RankFailed(
        f"The ranks agree on a batch size through gloo, which could not connect them ({headline(error)}). "
        "Set GLOO_SOCKET_IFNAME to a network interface on which all nodes reach each other, most likely the "
        f"one in NCCL_SOCKET_IFNAME. Here it is {'not set' if interface is None else repr(interface)}."
    )
    failed.__cause__ = error
    return failed


def _lost(error: RuntimeError) -> RankFailed:
    failed = RankFailed(
        "Another rank has died, or did not reach this check within the process group's timeout. With "
        "parallel=, a TorchDistributedTrial or a distributed trainer, every rank must check."
    )
    failed.__cause__ = error
    return failed


def _raise_shared(error: Exception) -> NoReturn:
    vars(error)[_IS_SHARED] = True
    raise error
