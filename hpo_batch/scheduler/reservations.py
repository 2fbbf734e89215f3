"""The reservations of this process's plans while they train.

Each accepted check leaves a *hold*. The holds of one trial, or of one thread, form a group, which has one
reservation on each device that it uses. The reservation ends with the last of its holds.
"""

import gc
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from torch import nn

from hpo_batch.device.base import Device
from hpo_batch.errors import tolerating
from hpo_batch.scheduler import ledger
from hpo_batch.scheduler.policy import Entry, Room
from hpo_batch.units import MIB

# Partly filled segments strand a few MiB in any process. More is worth a collection, or moving the model.
BYTES_WORTH_FREEING = 64 * MIB


@dataclass(eq=False)
class Owner:
    """A trial, as far as the scheduler must know it. Whoever makes one calls :func:`end` when it is over.

    Attributes:
        is_over: Asked now and then, in case that the trial has been ended from another process.
        checking: Held during each of its checks, since they use the same bytes.
        rooms: For each device, the room under which its first plan was made.
        sizes: For each device and signature, the largest size that it has been given.
    """

    label: str = ""
    is_over: Callable[[], bool] = bool
    group: str = ""
    checking: threading.RLock = field(default_factory=threading.RLock, repr=False)
    rooms: dict[str, Room] = field(default_factory=dict, repr=False)
    sizes: dict[tuple[str, str], int] = field(default_factory=dict, repr=False)


@dataclass(eq=False, kw_only=True)
class Hold:
    """One plan's part in a reservation.

    Attributes:
        kept_bytes: What its model will keep on the device while the group's other models train.
        is_entered: A ``with`` block is going to end it.
    """

    owner: Owner | None
    group: str
    device: Device
    size_bytes: int
    kept_bytes: int
    model: Callable[[], object]
    caps: bool
    is_entered: bool = False
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    thread: threading.Thread = field(default_factory=threading.current_thread)

    @property
    def key(self) -> str:
        """The key of this hold's reservation, which is also the id of that reservation's entry."""
        return f"{self.group}/{self.device.identity()}"

    @property
    def is_open_ended(self) -> bool:
        return self.owner is None and not self.is_entered


@dataclass
class _Reservation:
    entry: Entry
    beside_bytes: int = 0  # what the process held at the latest check, beyond that check's workload
    is_capped: bool = False
    threads: dict[threading.Thread, ExitStack] = field(default_factory=dict)  # whose current device it is


# The holds and the reservations change only within `ledger.editing()`.
_holds: list[Hold] = []
_reservations: dict[str, _Reservation] = {}


def weak(model: object) -> Callable[[], object]:
    """A hold must not keep its model alive."""
    try:
        return weakref.ref(model)
    except TypeError:
        return lambda: None


def begin_check(owner: Owner | None, trains: bool) -> tuple[str, bool]:
    """End what a new check ends. Returns its group, and whether it interrupts a training of its own."""
    thread = threading.current_thread()
    if trains:
        release(hold for hold in holds() if hold.is_open_ended)
    for latest in [hold.owner for hold in holds() if hold.thread is thread][-1:]:
        if latest and latest is not owner and latest.is_over():
            end(latest)
    with ledger.editing():
        group = next((hold.group for hold in _holds if hold.thread is thread), uuid.uuid4().hex)
        if owner:
            group = owner.group = owner.group or group
        return group, any(hold.group == group and owner in (None, hold.owner) for hold in _holds)


def holds() -> list[Hold]:
    return list(_holds)


def bytes_with(hold: Hold) -> int:
    """What the reservation must be, once it has this hold too."""
    return _shared_bytes([*(other for other in holds() if other.key == hold.key), hold])


def trials_bytes(hold: Hold) -> int:
    """The part of the reservation that this hold's own trial needs."""
    own = [other for other in holds() if other.key == hold.key and hold.owner and other.owner is hold.owner]
    return _shared_bytes([*own, hold])


def add(hold: Hold, entry: Entry, beside_bytes: int) -> bool:
    """Make the bytes that a check has taken the reservation of its group. Returns whether it is capped."""
    with ledger.editing() as own:
        entry = replace(entry, id=hold.key, is_training=True)
        reservation = _reservations.setdefault(hold.key, _Reservation(entry))
        own.entries[entry.id] = reservation.entry = entry
        reservation.beside_bytes = beside_bytes
        _holds.append(hold)
        if hold.caps and hold.thread not in reservation.threads:
            reservation.threads[hold.thread] = ExitStack()
            reservation.threads[hold.thread].enter_context(hold.device.as_current())
        _set_cap(reservation, hold.device, all(other.caps for other in _holds if other.key == hold.key))
        return reservation.is_capped


def enter(token: str) -> None:
    for hold in holds():
        hold.is_entered |= hold.token == token


def release_plan(token: str) -> None:
    release(hold for hold in holds() if hold.token == token)


def end(owner: Owner) -> None:
    release(hold for hold in holds() if hold.owner is owner)


def release(ended: Iterable[Hold]) -> None:
    """End holds. With a reservation's last one, its cap is lifted and the cache is given back."""
    for hold in list(ended):
        with ledger.editing() as own:
            if hold not in _holds:
                continue
            _holds.remove(hold)
            reservation = _reservations[hold.key]
            if others := [other for other in _holds if other.key == hold.key]:
                size_bytes = min(reservation.entry.size_bytes, _shared_bytes(others))
                reservation.entry = replace(reservation.entry, size_bytes=size_bytes)
                if reservation.entry.id in own.entries:
                    own.entries[reservation.entry.id] = reservation.entry
                _set_cap(reservation, hold.device, reservation.is_capped)
                continue
            del _reservations[hold.key]
            # Each thread has its own current device, which no other can set back.
            with reservation.threads.get(threading.current_thread(), ExitStack()):
                _withdraw(reservation, hold.device)


def lapse(hold: Hold) -> None:
    """Give up a reservation and keep its holds, so that the trial's next check reserves for all again."""
    with ledger.editing():
        if reservation := _reservations.get(hold.key):
            _withdraw(reservation, hold.device)


def _withdraw(reservation: _Reservation, device: Device) -> None:
    with ledger.editing() as own:
        # After a device-side assert every CUDA call raises, which must not hide the trial's own error.
        with tolerating(RuntimeError, doing=f"freeing {device.name}"):
            _set_cap(reservation, device, False)
            device.release_workspaces()
            if device.resident_bytes() > device.worker_bytes + reservation.beside_bytes + BYTES_WORTH_FREEING:
                gc.collect()  # the model may lie in a reference cycle
                device.release_cache()
        own.entries.pop(reservation.entry.id, None)
        own.last_active = time.monotonic()
        if device.has_context() and not own.resident_bytes.get(device.identity()):
            own.resident_bytes[device.identity()] = device.worker_bytes


def _set_cap(reservation: _Reservation, device: Device, is_capped: bool) -> None:
    if is_capped:
        device.set_cap(reservation.beside_bytes + reservation.entry.size_bytes)
    elif reservation.is_capped:
        device.lift_cap()
    reservation.is_capped = is_capped


def _shared_bytes(group: list[Hold]) -> int:
    """The largest training, beside the other models. One that is on the GPU already is counted there."""
    models = [(hold, hold.model()) for hold in group]
    kept = {id(model): hold.kept_bytes for hold, model in models if _is_still_on_host(model)}
    if not group[0].device.has_cache:
        kept = {}
    return max(hold.size_bytes + sum(kept.values()) - kept.get(id(model), 0) for hold, model in models)


def _is_still_on_host(model: object) -> bool:
    if isinstance(model, nn.Module):
        return all(parameter.is_cpu for parameter in model.parameters())
    return model is not None  # a function that builds one


def _forget_all() -> None:
    _holds.clear()
    _reservations.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
