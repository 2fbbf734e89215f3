"""Choose the device for one call among those that it may use, and reserve the memory for its training."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

from hpo_batch.device import training
from hpo_batch.device.budget import BudgetChanged, DeviceBudget
from hpo_batch.errors import warn
from hpo_batch.probe import headroom, messages
from hpo_batch.probe.decision import Decision, Request
from hpo_batch.probe.executor import Executor
from hpo_batch.workload.batches import ShortBatch
from hpo_batch.workload.tasks import Task

# A GPU other than the largest is tried if the size asked for is predicted to leave this much of it.
_SHARE_THAT_SURELY_FITS = 0.97


class Placement:
    """Only the largest GPU may lower or refuse a batch, so the answer is the same whichever is free.

    Args:
        budgets: One for each device. They share a reservation.
        trains: Whether a plan's bytes are reserved.
        caps: Whether its training is held to them.
    """

    def __init__(
        self, executor: Executor, budgets: Sequence[DeviceBudget], request: Request, trains: bool, caps: bool
    ) -> None:
        self.executor, self._budgets, self._request = executor, budgets, request
        self._trains, self.caps = trains, caps
        self._reservation = budgets[0].reservation
        self._too_small: list[DeviceBudget] = []
        self._waits = self._reservation.tries([budget.device for budget in budgets])
        next(self._waits)
        self._has_drained = self._has_grown = False
        for budget in budgets:
            budget.free_stranded_memory()

    def next_budget(self) -> DeviceBudget:
        """The budget to decide under, with room on its device to trace."""
        while not (usable := self._measure()):
            self._wait_for_others(self._budgets[0], 0)
        has_choice = self._trains and len(usable) > 1
        budget = self._acquire(dict.fromkeys(usable if has_choice else self._largest(usable)[:1], 0))
        if self._request.excess.per_weight:
            weight_bytes = self.executor.base(Task()).resident.weights
            for each in usable:
                each.weight_bytes = weight_bytes
                each.measure(each.room)
        return self._acquire(self._predicted(usable)) if has_choice else budget

    def is_final(self, budget: DeviceBudget, decision: Decision) -> bool:
        """Whether a decision stands. If not, another budget may do better."""
        if decision.outcome == "fits" and not decision.lowers_validation:
            return True
        largest = self._largest(self._budgets)
        if budget not in largest or (
            not decision.micro_batch_size and budget.allowed_bytes < largest[0].allowed_bytes
        ):
            self._too_small.append(budget)
            return False
        return bool(decision.micro_batch_size or decision.limit.bound == "kernel") or not self._busy(decision)

    def wait_if_busy(self, budget: DeviceBudget, decision: Decision) -> None:
        """After a decision that was not final."""
        if budget not in self._too_small and (busy := self._busy(decision)):
            self._wait_for_others(busy, decision.need_bytes)

    def reserve(self, budget: DeviceBudget, decision: Decision) -> Decision:
        """Wait for the bytes of a plan, and keep them for this thread's training."""
        if not (self._trains and decision.plan):
            return decision
        device, wanted_bytes = budget.device, budget.with_excess(decision.reserved_bytes)
        grant = budget.acquire(min(decision.peak_bytes, wanted_bytes), wanted_bytes, in_worker=False)
        if decision.outcome != "fits" and device.worker_bytes:
            before_bytes = budget.allowed_bytes
            budget.measure(grant.room)
            if budget.allowed_bytes > before_bytes and not self._has_grown:
                self._has_grown = True  # the contexts and neighbours that we could only guess are known now
                raise BudgetChanged
        if decision.outcome != "fits":
            self._warn_of_others(budget, decision)
        held_bytes = self._reservation.held_bytes(device)
        cap = device.capped(grant.size_bytes, held_bytes) if self.caps else nullcontext()
        training.hold(
            device, self._reservation.pass_on(), cap, self._request.is_over, self._request.is_guarded
        )
        is_capped = self.caps and grant.size_bytes < budget.whole_bytes
        return replace(decision, cap_bytes=grant.size_bytes if is_capped else 0, held_bytes=held_bytes)

    def _measure(self) -> list[DeviceBudget]:
        """Those with room for a context at least, whichever of our trials are running."""
        for budget in self._budgets:
            budget.measure()
        usable = [budget for budget in self._budgets if budget.room.total_bytes > budget.device.worker_bytes]
        largest = self._largest(usable)[:1] if usable else []
        return [budget for budget in usable if budget not in self._too_small or budget in largest]

    def _largest(self, budgets: Sequence[DeviceBudget]) -> list[DeviceBudget]:
        """The one with the largest budget, and then its like, which differ only by our workers' contexts."""
        best, *others = sorted(budgets, key=lambda budget: -budget.allowed_bytes)
        return [best] + [
            other
            for other in others
            if other.allowed_bytes == best.allowed_bytes
            or (
                other.device.capacity_bytes() == best.device.capacity_bytes()
                and not other.is_lowered_by_others
            )
        ]

    def _predicted(self, budgets: Sequence[DeviceBudget]) -> dict[DeviceBudget, int]:
        """The GPUs that may do, each with the bytes that the training is likely to reserve there."""
        assert self._request.sizes
        wanted, need_bytes = self._request.sizes[-1], max(budget.whole_bytes for budget in budgets)
        with suppress(ShortBatch):  # the planner says what is wrong
            need_bytes = self.executor.curve(Task(), wanted).bytes_at(wanted)
        largest = self._largest(budgets)
        return {
            budget: budget.with_excess(headroom.least_bytes(need_bytes))
            for budget in budgets
            if budget in largest or need_bytes <= budget.allowed_bytes * _SHARE_THAT_SURELY_FITS
        }

    def _acquire(self, wanted: dict[DeviceBudget, int]) -> DeviceBudget:
        budget = next(iter(wanted))
        if budget.device.worker_bytes:  # else a trace takes no memory
            by_device = {
                each.device: size or self._reservation.held_bytes(each.device)
                for each, size in wanted.items()
            }
            is_trace = not any(wanted.values())
            grant = self._reservation.acquire(by_device, in_worker=not budget.is_inline, is_trace=is_trace)
            budget = next(each for each in wanted if each.device is grant.device)
            if grant.size_bytes < 0:
                raise BudgetChanged
            self.executor.move_to(grant.device)
            budget.measure(None if budget.is_inline else grant.room)
        return budget

    def _busy(self, decision: Decision) -> DeviceBudget | None:
        return next((each for each in self._budgets if each.is_refused_by_others(decision.need_bytes)), None)

    def _wait_for_others(self, budget: DeviceBudget, need_bytes: int) -> None:
        if not self._has_drained:  # they may have left, which shows only between our trials
            self._has_drained = True
            self._reservation.acquire({budget.device: budget.device.capacity_bytes()}, in_worker=True)
            self._reservation.step_aside([budget.device], parks=False)
        elif next(self._waits, True):
            raise budget.busy(need_bytes, budget.allowed_bytes if need_bytes else budget.room.total_bytes)
        self._too_small.clear()

    def _warn_of_others(self, budget: DeviceBudget, decision: Decision) -> None:
        crowded = max(self._budgets, key=lambda each: each.idle_bytes)
        if crowded.is_lowered_by_others and crowded.idle_bytes > budget.allowed_bytes:
            warn(messages.lowered_by_others(crowded.device.name, crowded.room.others_bytes, decision.message))
