"""Starts a trial in a worker of `hb.optimize` on a GPU that has room for what it does before its check."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hpo_batch import defaults
from hpo_batch._torch.cuda import set_device_without_context
from hpo_batch.device.cuda import Cuda
from hpo_batch.scheduler import ledger, monitor, pool
from hpo_batch.scheduler.budget import with_headroom
from hpo_batch.scheduler.policy import Entry
from hpo_batch.scheduler.pool import PoolTrial
from hpo_batch.scheduler.waiting import Waiter


@contextmanager
def running(trial: PoolTrial, pool_id: str, gpus: Sequence[int]) -> Iterator[None]:
    """Make one of the GPUs the current device: the first, unless the study's trials need room early."""
    try:
        with trial.until_check:
            devices = [Cuda(index) for index in gpus]
            ledger.join()
            with ledger.editing() as own:
                own.pool = pool_id
            pool.trial, status = trial, trial.status
            if devices:
                device = devices[0]
                if status.early_bytes is not None:
                    device = _take_early_bytes(trial, devices, with_headroom(status.early_bytes))
                    trial.update(replace(trial.status, state=status.state))
                set_device_without_context(device.index)
                with ledger.editing() as own:  # so that what it allocates now is not taken for a stranger's
                    own.last_active = time.monotonic()
                    own.resident_bytes.setdefault(device.identity(), 0)
            yield
    finally:
        pool.trial = None


def _take_early_bytes(trial: PoolTrial, devices: list[Cuda], size_bytes: int) -> Cuda:
    with ledger.editing() as own:
        entry = Entry(id=uuid.uuid4().hex, process=own.id, group=uuid.uuid4().hex, since=time.monotonic())
    waiter = Waiter(entry, (), lambda: None, defaults.TIMEOUT_S, is_rank=False)
    monitor.check_begins(devices)
    trial.until_check.callback(monitor.check_ends)
    trial.until_check.callback(waiter.close)
    devices = [device for device in devices if device.has_context()] or devices  # its data may be there
    device = waiter.take(dict.fromkeys(devices, size_bytes), in_worker=False).device
    assert isinstance(device, Cuda)
    trial.until_check.callback(waiter.room, device)  # which publishes the context that it has by then
    return device
