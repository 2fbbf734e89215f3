"""Who may take what. These are pure functions of what the processes of one host have published."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# A reservation lapses when its process has been idle for this long and another waits.
IDLE_S = 30.0
# After a trial, its process may take this long to free the old model, build the next and check it.
BETWEEN_TRIALS_S = 10.0


@dataclass(frozen=True, kw_only=True)
class Entry:
    """The bytes that one check or one reservation holds or waits for. Devices go by their identity.

    Attributes:
        group: Entries of one trial or one thread. They take turns, so they share their bytes.
        since: Its place in line, by the clock that all of a host's processes share.
        label: The trial, for messages.
        context_bytes: A CUDA context that its process has yet to make, and that will outlast the trial.
        wants: While it waits, the bytes that it asks of each device that would do.
        in_worker: Its bytes are those of a worker process, which has a time limit.
        is_alone: It will cap its process's allocator, so it cannot share a GPU with another thread.
        has_context: Its process has a CUDA context, which only the end of that process frees.
        needs_contexts: What it waits for cannot be had until other processes of its pool have ended.
        is_pinned: Its trial has come too far to start again in another process.
    """

    id: str
    process: str
    group: str
    since: float
    label: str = ""
    device: str = ""
    size_bytes: int = 0
    context_bytes: int = 0
    wants: Mapping[str, int] = field(default_factory=dict)
    is_training: bool = False
    in_worker: bool = False
    is_alone: bool = False
    has_context: bool = False
    needs_contexts: bool = False
    is_pinned: bool = False


@dataclass(kw_only=True)
class Process:
    """What one process tells the others.

    Attributes:
        created: When it started, which tells it from a process with its pid in another container.
        heartbeat: When it last showed that it runs.
        last_active: When its latest check or reservation ended.
        resident_bytes: What it keeps on each device beside its entries: its context, and other tensors.
        others: For each device, when it measured what other people's processes hold, and those bytes.
        pool: The same for all workers of one call of ``hb.optimize``.
        is_stopped: Filled in by the reader.
    """

    id: str
    pid: int = 0
    created: float = 0.0
    heartbeat: float = 0.0
    last_active: float = -BETWEEN_TRIALS_S
    resident_bytes: dict[str, int] = field(default_factory=dict)
    others: dict[str, tuple[float, int]] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    pool: str = ""
    is_stopped: bool = False


class Room(NamedTuple):
    """A device's memory, whichever of our trials are running.

    Attributes:
        total_bytes: What our trials can share.
        others_bytes: What other people's processes hold, and ours that are idle, stopped or finished.
        free_bytes: What nobody holds now, with what the check itself holds.
        yielding_bytes: The part of the total that workers of this pool keep, and give up on demand.
    """

    total_bytes: int
    others_bytes: int
    free_bytes: int
    yielding_bytes: int = 0

    @property
    def present_bytes(self) -> int:
        """What our trials can share while those workers stay."""
        return self.total_bytes - self.yielding_bytes


def live_entries(processes: Iterable[Process]) -> list[Entry]:
    """A stopped process neither holds a reservation nor keeps its place in line."""
    return [entry for process in processes if not process.is_stopped for entry in process.entries.values()]


def holders(entry: Entry, device: str, entries: Sequence[Entry]) -> list[Entry]:
    """The entries of other groups that hold bytes here. A trial does not train while its next check waits."""
    waiting = {other.group for other in entries if device in other.wants}
    return [
        other
        for other in entries
        if other.group != entry.group
        and other.device == device
        and other.size_bytes + other.context_bytes
        and not (other.is_training and other.group in waiting)
    ]


def blockers(
    entry: Entry, device: str, size_bytes: int, total_bytes: int, entries: Sequence[Entry]
) -> list[Entry]:
    """Whom an entry must wait for: those that hold the bytes, and those that were waiting for them first.

    With none, it may take the bytes. So a small trial goes ahead only if it leaves room for the line.
    """
    holding, ahead = holders(entry, device, entries), []
    if entry.device != device or size_bytes > entry.size_bytes + entry.context_bytes:
        ahead = [other for other in entries if device in other.wants and _is_before(other, entry)]
    if entry.has_context and any(other.needs_contexts for other in ahead):
        # The line waits for this process to end, so its trial goes first.
        ahead = [other for other in ahead if other.has_context and not other.needs_contexts]
    if threads := _other_threads(entry, holding + ahead):
        return threads
    # One that waits for a thread of its own process could not use the bytes yet.
    ahead = [other for other in ahead if not _other_threads(other, holders(other, device, entries))]
    taken = {entry.group: _with_reservation(entry, device, size_bytes, entries)}
    for other in holding:
        taken[other.group] = max(taken.get(other.group, 0), other.size_bytes)
    for other in ahead:
        wanted_bytes = _with_reservation(other, device, other.wants[device], entries)
        taken[other.group] = max(taken.get(other.group, 0), wanted_bytes)
    return holding + ahead if sum(taken.values()) > total_bytes else []


def has_lapsed(entry: Entry, idle_s: float, entries: Sequence[Entry]) -> bool:
    """Whether a reservation, or a check that runs its steps inline, loses its bytes for being idle."""
    return not (entry.in_worker or entry.wants) and idle_s >= IDLE_S and is_waited_for(entry, entries)


def is_waited_for(entry: Entry, entries: Sequence[Entry]) -> bool:
    return any(entry.device in other.wants for other in entries if other.group != entry.group)


def resident_bytes(entry: Entry, device: str, processes: Sequence[Process]) -> int:
    """What our processes keep on a device, with the contexts that other trials are about to make."""
    holding = holders(entry, device, live_entries(processes))
    return sum(
        process.resident_bytes.get(device)
        or max((other.context_bytes for other in holding if other.process == process.id), default=0)
        for process in processes
    )


def yielding_bytes(entry: Entry, device: str, pool: str, others: Iterable[Process]) -> int:
    """What the pool's other workers keep on a device. Two pinned trials must not wait for each other."""
    yielding = [
        process
        for process in others
        if pool and process.pool == pool and not process.is_stopped
        if not (entry.is_pinned and any(e.is_pinned and not e.is_training for e in process.entries.values()))
    ]
    return resident_bytes(entry, device, yielding)


def must_yield(entry: Entry, entries: Iterable[Entry]) -> bool:
    """Of two checks that each need the room of the other's context, whether this one has to start again."""
    rivals = [other for other in entries if other.needs_contexts and other.has_context]
    return entry.has_context and any(other.is_pinned or _is_before(other, entry) for other in rivals)


def left_behind_bytes(device: str, context_bytes: int, others: Iterable[Process], now: float) -> int:
    """The tensors of processes that are stopped or have no more trials. They count like a stranger's."""
    return sum(
        max(process.resident_bytes.get(device, 0) - context_bytes, 0)
        for process in others
        if process.is_stopped or not (process.entries or _is_between_trials(process, now))
    )


def is_settled(device: str, others: Iterable[Process], now: float) -> bool:
    """Whether memory that nobody accounts for is someone else's, and not one of our workers' next model."""
    return not any(
        device in process.resident_bytes and _is_between_trials(process, now) for process in others
    )


def _is_between_trials(process: Process, now: float) -> bool:
    return not (process.is_stopped or process.entries) and now - process.last_active < BETWEEN_TRIALS_S


def _is_before(other: Entry, entry: Entry) -> bool:
    return other.group != entry.group and (other.since, other.id) < (entry.since, entry.id)


def _other_threads(entry: Entry, others: Iterable[Entry]) -> list[Entry]:
    return [other for other in others if entry.is_alone and other.process == entry.process]


def _with_reservation(entry: Entry, device: str, size_bytes: int, entries: Sequence[Entry]) -> int:
    """A trial goes back to training after its check, so it needs what it has reserved as well."""
    own = (other for other in entries if other.group == entry.group and other.device == device)
    return max([size_bytes, *(other.size_bytes for other in own if other.is_training)])
