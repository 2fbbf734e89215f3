"""Keep memory from changing a score: refuse a split or a lower validation size that would."""

from dataclasses import replace
from functools import partial

from hpo_batch.device.cpu import Cpu
from hpo_batch.errors import WorkloadError, tolerating
from hpo_batch.probe import messages
from hpo_batch.probe.comparison import Comparison
from hpo_batch.probe.decision import Decision, Request
from hpo_batch.probe.executor import open_executor
from hpo_batch.probe.probe import Probe
from hpo_batch.probe.split_comparison import compare_split
from hpo_batch.probe.validation_comparison import compare_validation
from hpo_batch.workload.redo import Redo
from hpo_batch.workload.workload import Workload


def with_split_compared(probe: Probe, request: Request, decision: Decision, shortfall: str) -> Decision:
    """A decision to split, once its micro-batches have been compared with the whole batch."""
    plan = decision.plan
    assert plan is not None
    question = partial(compare_split, batch_size=plan.batch_size, micro_batch_size=plan.micro_batch_size)
    found = probe.compare(question, decision.peak_bytes)
    if (found.difference or found.obstacle) and not request.may_split_inexactly:
        message = messages.sentences(shortfall, messages.split_is_refused(found))
        return _refused(decision, decision.wanted_bytes, message)
    redo = plan._redo and Redo(plan.micro_batch_size, is_summed=found.is_summed)
    cause = messages.why_inexact(found)
    return replace(
        decision,
        plan=replace(plan, _is_summed=found.is_summed, _redo=redo),
        inexact_split=cause,
        message=messages.sentences(decision.message, cause and f"The split is not exact: {cause}."),
    )


def with_validation_compared(
    probe: Probe, request: Request, decision: Decision, wanted: int, need_bytes: int
) -> Decision:
    """A decision to validate at less than `wanted`, which would need so many bytes."""
    plan = decision.plan
    assert plan is not None and plan.eval_batch_size
    size = plan.eval_batch_size
    found = probe.compare(partial(compare_validation, fitting_size=size), decision.peak_bytes)
    if not found.difference:
        return replace(decision, lower_eval_size=size)
    if request.can_make_room_for_validation:
        return replace(decision, plan=replace(plan, eval_batch_size=0))
    message = messages.validation_is_not_lowered(wanted, size, probe.budget.allowed_bytes, found.difference)
    return _refused(decision, need_bytes, message)


def compare_after_an_oom(
    work: Workload, size: int, *, may_be_inexact: bool, inline: bool, timeout_s: float
) -> bool | None:
    """For a batch that was to train whole: whether its loss is a sum, or None if it must not be split.

    It runs on the host, since the training holds the GPU.
    """
    found, host = Comparison(obstacle="the comparison failed"), Cpu()
    with (
        tolerating(WorkloadError, doing="comparing a split after an OOM"),
        open_executor(work, host, inline=inline, timeout_s=timeout_s) as executor,
    ):
        question = partial(compare_split, batch_size=size, micro_batch_size=min(size // 2, 4))
        found = executor.compare(host, question, 0)
    return None if (found.difference or found.obstacle) and not may_be_inexact else found.is_summed


def _refused(decision: Decision, need_bytes: int, message: str) -> Decision:
    need_bytes = max(need_bytes, decision.limit.budget_bytes + 1)
    return Decision(
        outcome="too_big",
        limit=decision.limit,
        need_bytes=need_bytes,
        wanted_bytes=max(need_bytes, decision.wanted_bytes),
        device=decision.device,
        message=message,
        is_fact=decision.is_fact,
        environment=decision.environment,
    )
