"""Real ranks: processes that are connected by gloo on loopback, and run whatever they are sent."""

import multiprocessing
import os
import tempfile
import traceback
from pathlib import Path

import cloudpickle
import torch.distributed as dist

LONGEST_CALL_S = 280


class RealRanks:
    """`ranks(function, *args)` calls `function(rank, *args)` on each, and returns their results.

    They start at the first call, and again at the first after `close`.
    """

    def __init__(self, size=2):
        self._size, self._pipes, self._processes = size, [], []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("spawn")
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, self._size, Path(self._folder.name, "group")
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def __call__(self, function, *args):
        if not self._processes:
            self._start()
        settings = {name: value for name, value in os.environ.items() if name.startswith(("HPO_", "XDG_"))}
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps((function, args, settings)))
        replies = [_reply(pipe) for pipe in self._pipes]
        errors = [f"On rank {rank}: {error}" for rank, (_, error) in enumerate(replies) if error]
        if errors:
            self.close()  # they may be out of step
        assert not errors, "\n".join(errors)
        return [result for result, _ in replies]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._pipes, self._processes = [], []


def _reply(pipe):
    try:
        return cloudpickle.loads(pipe.recv_bytes()) if pipe.poll(LONGEST_CALL_S) else (None, "It hangs.")
    except EOFError:
        return "died", None


def _serve(pipe, rank, size, path):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))  # as torchrun sets them
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)))
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)
    as_started = dict(os.environ)
    while True:
        try:
            function, args, settings = cloudpickle.loads(pipe.recv_bytes())
            os.environ.clear()  # a Trainer leaves its settings there
            os.environ.update(as_started | settings)
            reply = function(rank, *args), None
        except EOFError:
            return
        except Exception:
            reply = None, traceback.format_exc()
        pipe.send_bytes(cloudpickle.dumps(reply))


def outcome_of(function, kind=Exception):
    """What it returns, or the class and the message of what it raises."""
    try:
        return function()
    except kind as error:
        return type(error), str(error)
