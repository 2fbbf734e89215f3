"""One call of `hb.optimize`. For each worker, a thread asks, answers that worker's calls, and tells.

The threads share one lock, which each gives up only while it waits for its worker. So the user's storage,
sampler, pruner and callbacks are never used by two at once. Callbacks run in the thread that called
`hb.optimize`, since what they use may belong to it: an SQLite connection, a figure, a tracker's active run.
"""

import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from optuna import Study, Trial
from optuna.samplers import GridSampler
from optuna.trial import FrozenTrial

from hpo_batch.errors import Error
from hpo_batch.scheduler.pool import Status
from hpo_batch.study import history, internals
from hpo_batch.study.attrs import INTERRUPTED
from hpo_batch.study.internals import RunningTrial
from hpo_batch.study.optimize import remote
from hpo_batch.study.optimize.channel import Raised, Twins, receive, send
from hpo_batch.study.optimize.in_worker import Job, Outcome
from hpo_batch.study.optimize.machine import Machine
from hpo_batch.study.optimize.processes import Process, Processes

_POLL_S, _SIGNAL_S = 0.05, 0.5
# How long a worker that has no more trials may take to finish its threads and its exit handlers.
_EXIT_S = 60.0


class WorkerDied(Error):
    """A trial's process crashed or was killed. The trial fails, and the study goes on."""


@dataclass(kw_only=True)
class Run:
    """What the threads share.

    Attributes:
        wants_a_trial: Asked before each trial, with the number that this call has started.
        on_start: Called with each trial before a worker gets it.
        on_interrupt: Called with each trial that an interrupt is about to fail.
        ended: The ids of the trials whose callbacks have yet to begin.
        callbacks_due: How many trials' callbacks have yet to end. No trial starts meanwhile.
        has_checked: Whether a trial has begun a check. Until then, each has a GPU to itself.
        names_its_gpu: Whether a trial has used another GPU than its worker's, as with "cuda:0".
        needs_contexts: Whether a check has needed the room of workers' contexts.
    """

    study: Study
    machine: Machine
    processes: Processes
    twins: Twins
    wants_a_trial: Callable[[int], bool]
    on_start: Callable[[Trial], None]
    on_interrupt: Callable[[Trial], None]
    catch: tuple[type[Exception], ...]
    callbacks: Sequence[Callable[[Study, FrozenTrial], None]]
    timeout_s: float | None
    began: float = field(default_factory=time.monotonic)
    lock: threading.Condition = field(default_factory=threading.Condition)
    slots: list["Slot"] = field(default_factory=list)
    errors: list[BaseException] = field(default_factory=list)
    ended: queue.SimpleQueue[int] = field(default_factory=queue.SimpleQueue)
    callbacks_due: int = 0
    started: int = 0
    finished: int = 0
    has_checked: bool = False
    names_its_gpu: bool = False
    needs_contexts: bool = False
    early_bytes: int | None = None
    is_interrupted: bool = False

    @property
    def at_once(self) -> int:
        if self.has_checked:
            return self.machine.workers
        return 1 if self.names_its_gpu else self.machine.workers_before_a_check

    def until_done(self, tick: Callable[[], None]) -> None:
        """Run the trials. After an error those under way finish; an interrupt fails them at once."""
        self.slots = [Slot(self, index) for index in range(self.machine.workers)]
        try:
            for slot in self.slots:
                slot.thread.start()
            while not all(slot.has_ended.is_set() for slot in self.slots) or self.callbacks_due:
                self._call_back()
                tick()
        except BaseException:
            self.is_interrupted = True
            self.processes.kill()
            for slot in self.slots:
                if slot.thread.ident:
                    slot.has_ended.wait()
            raise
        if self.errors:
            raise self.errors[0]

    def _call_back(self) -> None:
        """Wait a moment for a trial to end, and call its callbacks."""
        try:
            trial_id = self.ended.get(timeout=_POLL_S)
        except queue.Empty:
            return
        with self.lock, remote.optimizing(self.study):
            try:
                for callback in self.callbacks:
                    callback(self.study, remote.stored_trial(self.study, trial_id))
            except (Exception, SystemExit) as error:
                self.errors.append(error)
            self.callbacks_due -= 1
            self.lock.notify_all()

    def is_over(self) -> bool:
        is_late = self.timeout_s is not None and time.monotonic() - self.began >= self.timeout_s
        has_ended = self.errors or self.is_interrupted or is_late or remote.is_stopped(self.study)
        return bool(has_ended) or not self.wants_a_trial(self.started)


class Slot:
    """A thread and its worker, which is replaced when need be. A slot with no trial to run has no worker."""

    def __init__(self, run: Run, index: int) -> None:
        self._run, self._index = run, index
        self.thread = threading.Thread(target=self._work, name=f"hpo-batch-worker-{index}", daemon=True)
        self.has_ended = threading.Event()
        self.trial: RunningTrial | None = None
        self.status = Status()
        self._process: Process | None = None
        self._outcome = Outcome()
        self._was_terminated = False

    def _work(self) -> None:
        run = self._run
        try:
            with run.lock, remote.optimizing(run.study):
                try:
                    while self._wait_for_turn():
                        self._run_trial()
                finally:
                    self._end_worker()
        except BaseException as error:
            run.errors.append(error)
        finally:
            self.has_ended.set()

    def _wait_for_turn(self) -> bool:
        run = self._run
        while not run.is_over():
            running = [slot.trial.key[1] for slot in run.slots if slot.trial]
            if not run.callbacks_due:  # one may stop the study, or enqueue a trial
                if self._index < run.at_once and not remote.must_wait_for_a_point(run.study, running):
                    return True
                if self._outcome.contexts:
                    self._end_worker()
            run.lock.wait(_POLL_S * 4)
        return False

    def _run_trial(self) -> None:
        run = self._run
        run.started += 1
        try:
            remote.run_trial(run.study, self._objective, (*run.catch, WorkerDied))
            assert self.trial
            if run.callbacks:
                run.callbacks_due += 1
                run.ended.put(self.trial.key[1])
        except BaseException as error:
            run.errors.append(error)
        run.finished += 1
        running, self.trial = self.trial, None
        run.lock.notify_all()
        if running and self._process:
            with suppress(WorkerDied):  # the trial has its result
                self._converse(remote.stored_trial(run.study, running.key[1]).state)
        if self._outcome.is_broken or (self._outcome.contexts and run.needs_contexts):
            self._end_worker()

    def _objective(self, trial: Trial) -> Any:
        run = self._run
        self.trial = running = RunningTrial.of_live(trial)
        run.on_start(trial)
        try:
            outcome = self._outcome = self._in_worker(running)
        except Error:
            # Slurm signals all of a job's processes, and the worker's death may be the first news of that.
            if not run.lock.wait_for(lambda: run.is_interrupted, _SIGNAL_S if self._was_terminated else 0):
                raise
            running.set_system_attr(INTERRUPTED, True)
            run.on_interrupt(remote.live_trial(run.study, running.frozen))
            raise KeyboardInterrupt from None
        finally:  # for Optuna's line in the log
            running.frozen.params.update(remote.stored_trial(run.study, running.key[1]).params)
        if internals.is_or_wraps(run.study.sampler, GridSampler):
            history.inform_sampler(running)  # or the grid stops before its last cell's retry
        if not outcome.raised:
            return outcome.value
        error = outcome.raised.error(run.twins)
        if outcome.is_broken:
            raise WorkerDied(f"The trial left its worker process unusable: {error!r}") from error.__cause__
        raise error

    def _in_worker(self, trial: RunningTrial) -> Outcome:
        run = self._run
        while True:
            self.status = Status()
            if not self._process:
                with self._unlocked():
                    self._process = run.processes.start_worker()
                self._converse()
            job = Job(
                trial_id=trial.key[1],
                gpus=run.machine.gpus_for(self._index),
                threads=run.machine.threads_for(run.at_once),
                early_bytes=run.early_bytes,
            )
            outcome: Outcome = self._converse(job)
            run.names_its_gpu |= bool(outcome.contexts.difference(job.gpus[:1]))
            if not outcome.must_start_again:
                return outcome
            self._end_worker()

    def _converse(self, *answers: object) -> Any:
        """Answer the worker's open question, and then its calls, until it has an outcome or wants a job."""
        run, process = self._run, self._process
        assert process
        data = run.twins.dumps(answers[0]) if answers else None
        while True:
            try:
                with self._unlocked():
                    if data:
                        send(process.requests, data)
                    data = receive(process.replies)
            except (OSError, EOFError, ValueError):
                self._process, self._outcome = None, Outcome()
                with self._unlocked():
                    ending = run.processes.finish(process)
                self._was_terminated = process.code in (None, -signal.SIGTERM)
                raise WorkerDied(f"The trial's worker process {ending}.") from None
            try:
                topic, args = run.twins.loads(data)
                if topic in ("next", "outcome"):
                    return args[0] if args else None
                answer = self._note(*args) if topic == "status" else args[0](*args[1:])
                data = run.twins.dumps(answer)
            except Exception as error:
                data = run.twins.dumps(Raised.of(error, run.twins))

    def _note(self, status: Status) -> int:
        """Returns the worker's share of threads."""
        run, self.status = self._run, status
        run.needs_contexts |= status.needs_contexts
        if status.early_bytes is not None:
            run.early_bytes = max(run.early_bytes or 0, status.early_bytes)
        if status.has_checked and not run.has_checked:
            run.has_checked = True
            run.lock.notify_all()
        return run.machine.threads_for(run.at_once)

    def _end_worker(self) -> None:
        """Its exit handlers may still log, so its calls are answered until it has gone."""
        if process := self._process:
            timer = threading.Timer(_EXIT_S, process.kill)
            timer.daemon = True
            timer.start()
            with suppress(WorkerDied):
                while True:
                    self._converse(None)
            timer.cancel()

    @contextmanager
    def _unlocked(self) -> Iterator[None]:
        self._run.lock.release()
        try:
            yield
        finally:
            self._run.lock.acquire()
