"""The worker's entry point: take on the caller's state, then answer its calls until it hangs up."""

import faulthandler
import importlib
import os
import pickle
import sys
import threading
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from hpo_batch.data.batches import ShortBatch
from hpo_batch.device import context, mps
from hpo_batch.device.failures import classify
from hpo_batch.device.flags import apply_flags, read_flags
from hpo_batch.errors import DeviceBusy, Error, WorkloadError, tolerating
from hpo_batch.records import Failure
from hpo_batch.sandbox.lifecycle import remove_scratch, reporting_refusals, sandbox_this_process
from hpo_batch.sandbox.trackers import describe_runs
from hpo_batch.worker.launch import stop_starting_early
from hpo_batch.worker.user_globals import frameworks_among, shadowed_frameworks


class ForkedTooLate(Exception):
    """An import started CUDA in the fork server, so its children cannot use it."""


@dataclass(frozen=True)
class Program:
    """The state of the caller that a pickle leaves out."""

    path: list[str]
    argv: list[str]
    folder: str | None
    environ: dict[str, str]
    flags: dict[str, Any]
    shadowed: list[str]  # frameworks whose names the user's own modules have
    runs: dict[str, Any]  # of its experiment trackers

    @classmethod
    def capture(cls) -> "Program":
        try:
            folder = os.getcwd()
        except OSError:  # it was deleted
            folder = None
        return cls(
            list(sys.path),
            list(sys.argv),
            folder,
            dict(os.environ),
            read_flags(),
            shadowed_frameworks(),
            describe_runs(),
        )

    def adopt(self) -> None:
        sys.path[:], sys.argv[:] = self.path, self.argv
        for name in [name for name in sys.modules if name.partition(".")[0] in self.shadowed]:
            del sys.modules[name]  # the fork server may have imported the framework of that name
        os.environ.clear()
        os.environ.update(self.environ)
        if self.folder:
            os.chdir(self.folder)
        apply_flags(self.flags)


def serve(requests: IO[bytes], replies: IO[bytes], scratch: str) -> None:
    faulthandler.enable()
    if callable(job := pickle.load(requests)):  # a process that runs trials, and so has no sandbox
        job(requests, replies)
        return
    warnings.simplefilter("ignore")
    stop_starting_early()  # a module of the user's may make a prober when it is imported
    # If the host runs out of memory, the kernel should take us and not the study.
    with tolerating(OSError, doing="setting the OOM score"):
        Path("/proc/self/oom_score_adj").write_text("1000")
    inherited = set(sys.modules)
    program, payload = job
    program.adopt()
    sandbox_this_process(scratch, program.runs)
    importlib.invalidate_caches()  # the fork server's view of the folders may be hours old
    with mps.stopping_when_asked():
        _answer_calls(requests, replies, payload, inherited)


def _answer_calls(requests: IO[bytes], replies: IO[bytes], payload: object, inherited: set[str]) -> None:
    while True:
        try:
            function, arguments = pickle.load(requests)
        except EOFError:
            return
        try:
            with reporting_refusals():
                reply = function(payload, **arguments)
        except (Error, ShortBatch) as error:
            reply = error
        except BaseException as error:
            is_forked = classify(error) is Failure.FORKED
            reply = (
                ForkedTooLate()
                if is_forked
                else WorkloadError(f"The workload raised:\n{traceback.format_exc()}")
            )
        contexts = context.measure(was_full=isinstance(reply, DeviceBusy))
        pickle.dump((reply, frameworks_among(sys.modules.keys() - inherited), contexts), replies, protocol=5)
        replies.flush()


def serve_spawned(caller_pid: int, scratch: str, output: int = 2) -> None:
    """Where there is no fork. The calls come on standard input, which the user's code must not share."""
    caller = psutil.Process(caller_pid)

    def leave_with_caller() -> None:
        with tolerating(psutil.Error, doing="watching the caller"):
            while caller.is_running() and caller.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        remove_scratch(scratch)
        os._exit(1)

    threading.Thread(target=leave_with_caller, daemon=True).start()
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb") as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        serve(requests, replies, scratch)
    remove_scratch(scratch)
    os._exit(0)
