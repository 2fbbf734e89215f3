"""The caller's hold on its worker processes."""

import codecs
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO

from hpo_batch.errors import UsageError, WorkerNotStarted, tolerating
from hpo_batch.study.optimize import in_worker
from hpo_batch.study.optimize.in_worker import CudaStarted, Setup
from hpo_batch.worker import launch
from hpo_batch.worker.runner import ending_of

_OUTPUT_S = 1.0


class Process:
    """A worker or the template. What it prints goes to the caller's streams, which may be a notebook's."""

    def __init__(self, fork: Callable[[IO[bytes]], launch.Process] | None) -> None:
        self._files, self._relays = ExitStack(), list[threading.Thread]()
        self.code: int | None = None
        self._finishing = threading.Lock()
        try:
            log = self._pipe_to("stderr")
            # Windows cannot pass a third descriptor.
            output = None if fork or sys.platform == "win32" else self._pipe_to("stdout")
            self._process = fork(log) if fork else launch.Spawned(log, output)
        except BaseException:
            self._files.close()
            raise
        self.requests, self.replies, self.kill = (
            self._process.requests,
            self._process.replies,
            self._process.kill,
        )

    def begin(self, job: Callable[[IO[bytes], IO[bytes]], None]) -> CudaStarted | None:
        """Send its job, and return its first answer."""
        try:
            pickle.dump(job, self.requests)
            self.requests.flush()
            if isinstance(self._process, launch.Forked):
                pickle.load(self.replies)
                with self.socket() as channel:
                    socket.send_fds(
                        channel, [b"+"], [self._pipe_to("stdout").fileno(), launch.lend_fork_server()]
                    )
            answer: str | CudaStarted | None = pickle.load(self.replies)
        except (OSError, EOFError, ValueError):
            raise WorkerNotStarted(
                f"A worker process {self.finish()} while it loaded the objective."
            ) from None
        if isinstance(answer, str):
            raise UsageError(f"A worker process cannot load the objective:\n{answer}")
        return answer

    def socket(self) -> socket.socket:
        return socket.socket(fileno=os.dup(self.requests.fileno()))

    def finish(self) -> str:
        """Kill it and all that it has started, wait for that, and say how it ended."""
        with self._finishing:
            if self._relays:
                with self._files:
                    self.code = self._process.finish()
                while self._relays:
                    self._relays.pop().join(_OUTPUT_S)
        return ending_of(self.code).rstrip(",")

    def _pipe_to(self, stream: str) -> IO[bytes]:
        source, sink = os.pipe()
        self._relays.append(threading.Thread(target=_relay, args=(source, stream), daemon=True))
        self._relays[-1].start()
        return self._files.enter_context(open(sink, "wb", buffering=0))


def _relay(source: int, stream: str) -> None:
    """Whole lines only, so that workers do not write into each other's. Of a progress bar, its last state."""
    decoder, pending = codecs.getincrementaldecoder("utf-8")(errors="replace"), ""
    with open(source, "rb", buffering=0) as pipe:
        while (chunk := pipe.read(2**16)) or pending:
            *lines, pending = (pending + (decoder.decode(chunk) if chunk else "\n")).split("\n")
            pending = pending[max(pending.rstrip("\r").rfind("\r"), 0) :]
            text = "".join(line.rstrip("\r").rpartition("\r")[2] + "\n" for line in lines)
            with tolerating(OSError, ValueError, AttributeError, doing="showing a worker's output"):
                getattr(sys, stream).write(text)
                getattr(sys, stream).flush()


class _Template:
    """A process that has loaded the objective, and runs the fork server's loop."""

    def __init__(self, process: Process) -> None:
        self.process = process

    def request(self, frameworks: list[str], descriptors: list[int], scratch: str) -> None:
        with self.process.socket() as control:
            launch.send_request(control, frameworks, descriptors, scratch)

    def log_tail(self) -> str:
        return ""  # its output has been shown

    def kill(self) -> None:
        self.process.finish()


class Processes:
    """Starts workers, from any thread, and leaves none behind."""

    def __init__(self, setup: Setup, frameworks: list[str]) -> None:
        self._setup, self._frameworks = setup, [*frameworks, in_worker.__name__]
        self._template: _Template | None = None
        self._started: set[Process] = set()
        self._forking, self._is_killed = threading.Lock(), False

    def load(self) -> None:
        """Raises if the objective cannot be loaded in another process."""
        if launch.can_fork():
            process = self._start(partial(launch.launch, self._frameworks))
            self._template = _Template(process)
            if cuda := process.begin(partial(in_worker.serve_as_template, self._setup)):
                self._end_template()  # each worker loads the objective for itself
            if cuda is CudaStarted.IN_THE_FORK_SERVER:
                launch.stop_forking()
        if not launch.can_fork():
            self.finish(self.start_worker())

    def start_worker(self) -> Process:
        with self._forking:
            try:
                process = self._fork()
            except (WorkerNotStarted, ValueError):
                if self._is_killed or not self._template:
                    raise
                self._end_template()  # something has killed it
                self.load()
                process = self._fork()
        try:
            process.begin(partial(in_worker.serve_as_worker, self._setup, launch.can_fork()))
        except BaseException:
            self.finish(process)
            raise
        return process

    def finish(self, process: Process) -> str:
        ending = process.finish()
        self._started.discard(process)
        return ending

    def kill(self) -> None:
        """End every worker at once, and any that starts later."""
        self._is_killed = True
        for process in list(self._started):
            if not (self._template and process is self._template.process):
                process.kill()

    def close(self) -> None:
        self.kill()
        for process in list(self._started):
            if not (self._template and process is self._template.process):
                self.finish(process)
        self._end_template()

    def _end_template(self) -> None:
        if template := self._template:
            self._template = None
            # Left to end by itself, it is reaped by its parent. One that is still loading is killed.
            with suppress(OSError, ValueError), template.process.socket() as control:
                control.shutdown(socket.SHUT_WR)
                control.settimeout(_OUTPUT_S)
                control.recv(1)
            self.finish(template.process)

    def _fork(self) -> Process:
        if self._template:
            return self._start(partial(launch.Forked, [], server=self._template))
        return self._start(partial(launch.launch, self._frameworks) if launch.can_fork() else None)

    def _start(self, fork: Callable[[IO[bytes]], launch.Process] | None) -> Process:
        try:
            self._started.add(process := Process(fork))
        except OSError as error:
            raise WorkerNotStarted(
                f"No worker process could be started: {error}. Try fewer workers."
            ) from error
        if self._is_killed:
            process.kill()
        return process
