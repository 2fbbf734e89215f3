"""Traces of a workload, with no probe around them."""

from hpo_batch.device.cpu import Cpu
from hpo_batch.probe.executor import open_executor
from hpo_batch.workload.tasks import Task


def trace_of(work, size=2, target=None):
    with open_executor(work, target or Cpu(), inline=True, timeout_s=600) as executor:
        return executor.trace(Task(), size)
