"""The bytes that one call may use, and the bounded wait for them."""

from collections.abc import Callable

import tenacity

from hpo_batch.device.base import Device
from hpo_batch.device.locks import DeviceLock
from hpo_batch.device.storages import storage_bytes
from hpo_batch.errors import DeviceBusy
from hpo_batch.units import Budget, format_bytes
from hpo_batch.worker.payload import own_tensors
from hpo_batch.workload.workload import Workload


class Squeezed(DeviceBusy):
    """What others leave is too little, and an idle device might do."""


class Allowance:
    """Attributes:
    allowed_bytes: The budget less the margin.
    is_squeezed: The budget is what happened to be free, and others hold a real share of the device.
    """

    def __init__(
        self,
        device: Device,
        seat: DeviceLock,
        work: Workload,
        budget: Budget | None,
        margin: float,
        wait_s: float,
    ) -> None:
        self._device, self._seat, self._wait_s = device, seat, wait_s
        self._own_bytes = storage_bytes(device.resident(own_tensors(work)))
        device.release_cache()
        if device.worker_bytes:
            self.wait_for(1)  # even a trace needs room for a context
        room_bytes = self._room_bytes()
        if budget is None:
            budget_bytes = device.default_budget(room_bytes)
        else:
            budget_bytes = device.usable_budget(budget.bytes_of(device.capacity_bytes()), room_bytes)
        self.allowed_bytes = max(int(budget_bytes * (1 - margin)), 1)
        self._idle_bytes = int(
            device.default_budget(device.capacity_bytes() - 2 * device.worker_bytes) * (1 - margin)
        )
        self.is_squeezed = budget is None and device.is_crowded(room_bytes)

    def wait_for(self, need_bytes: int) -> None:
        self._wait(lambda: self._room_bytes() >= need_bytes, need_bytes)

    def raise_if_squeezed(self, need_bytes: int) -> None:
        if self.is_squeezed and need_bytes <= self._idle_bytes:
            need, left = format_bytes(need_bytes), format_bytes(self.allowed_bytes)
            raise Squeezed(f"{self._device.name} is busy: this needs {need}, and others leave {left}.")

    def is_model_in_the_way(self) -> bool:
        return self._own_bytes > 0 and self._room_bytes() - self._own_bytes < self.allowed_bytes

    def promise(self, need_bytes: int) -> None:
        claimed_bytes = need_bytes + self._device.worker_bytes  # the training may have no context yet
        self._wait(lambda: self._seat.promise(claimed_bytes, self._own_bytes), need_bytes)

    def _room_bytes(self) -> int:
        return max(self._seat.room_bytes() + self._own_bytes - self._device.worker_bytes, 0)

    def _wait(self, is_ready: Callable[[], bool], need_bytes: int) -> None:
        for attempt in patiently(self._wait_s, DeviceBusy):
            with attempt:
                if not is_ready():
                    raise DeviceBusy(
                        f"{self._device.name} is busy: this needs {format_bytes(need_bytes)}, and after "
                        f"{self._wait_s:g} s only {format_bytes(self._room_bytes())} is free and not "
                        'promised to another worker. Give each its own share, as in budget="45%".'
                    )


def patiently(wait_s: float, error: type[DeviceBusy]) -> tenacity.Retrying:
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(error),
        stop=tenacity.stop_after_delay(wait_s),
        wait=tenacity.wait_exponential(multiplier=0.1, max=2),
        reraise=True,
    )
