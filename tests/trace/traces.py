"""Traces of a workload, with no probe around them."""

from hpo_batch.device.cpu import Cpu
from hpo_batch.probe.worker import open_worker
from hpo_batch.records import Task


def trace_of(work, size=2, target=None):
    with open_worker(work, target or Cpu(), inline=True, timeout_s=600) as worker:
        return worker.trace(Task(), size)
