"""Lets forks of a process use its fork server, since each would spend seconds on starting its own."""

from hpo_batch.worker import launch


def start():
    """Call it before the fork."""
    return launch._servers.start()


def borrow(server):
    """Call it in the fork. A worker takes on its caller's environment, and so its null GPUs."""
    server.process.poll = lambda: server.process.returncode  # only its parent can ask the kernel
    server.stop = lambda: None
    launch._servers._started.append(server)


def stop():
    launch._servers.stop()
