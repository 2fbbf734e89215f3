"""Say why a batch was refused, lowered, split or checkpointed. The figures come first, and then a fix."""

from hpo_batch.memory.curve import Curve
from hpo_batch.memory.excess import Excess
from hpo_batch.micro_batches import chunk_size, describe_split
from hpo_batch.probe.bracket import SearchResult
from hpo_batch.probe.evidence import Evidence, WorkloadInfo
from hpo_batch.records import Candidate, Comparison
from hpo_batch.scheduler.budget import DeviceBudget
from hpo_batch.units import format_budget, format_bytes, unit_for

FIX_FOR_GROWTH = "Move what it collects to the host, or reduce it in each step."


def sentences(*parts: str) -> str:
    return " ".join(part for part in parts if part)


def shortfall(found: SearchResult, curve: Curve, size: int, need_bytes: int, budget: DeviceBudget) -> str:
    """As in "batch 128 needs 14.2 GiB and 11.4 GiB is allowed (weights 0.5, ...); 96 fits."."""
    failure, fitting = found.first_failure, _fitting(found.max_batch)
    if size % found.multiple and found.bound == "ceiling":
        return f"batch {size} is not a multiple of {found.multiple}."
    if failure and found.bound == "kernel":
        reason = failure.message.partition("\n")[0].rstrip(".")
        return f"batch {failure.batch_size} fails ({reason}); {fitting}"
    if failure and failure.outcome == "late_oom":
        return f"batch {failure.batch_size} once ran out of memory later in training; {fitting}"
    unit_bytes = unit_for(need_bytes)[1]
    amounts = {part: f"{size / unit_bytes:.1f}" for part, size in curve.breakdown(size, need_bytes).items()}
    parts = ", ".join(f"{part} {amount}" for part, amount in amounts.items() if amount != "0.0")
    return f"batch {size} {_needs(need_bytes, budget)} ({parts}); {fitting}"


def trains_as(candidate: Candidate, evidence: Evidence) -> str:
    if evidence.workload.only_predicts:
        return f"It predicts at {candidate.batch_size}."
    block_count = evidence.base_trace.block_count
    size, micro_size, count = candidate.batch_size, candidate.micro_batch_size, candidate.checkpointed_blocks
    batch = f"as {describe_split(size, micro_size)}" if micro_size else f"at {size}"
    return f"It trains {batch}{f', with {count} of its {block_count} blocks checkpointed' if count else ''}."


def checkpointing_would_do(has_remedies: bool) -> str:
    fix = 'add "checkpoint" to too_big' if has_remedies else 'pass too_big="checkpoint"'
    return f"With activation checkpointing the whole batch should fit: {fix}."


def checkpointing_did_not_do(block_count: int, error: str) -> str:
    if not block_count:
        return "The model has no repeated blocks to checkpoint."
    if error:
        return f"With its blocks checkpointed, the step fails ({error.splitlines()[0].rstrip('.')})."
    return f"To checkpoint all {block_count} of its blocks is not enough."


def allows_for(excess: Excess) -> str:
    told = "The rest of the budget is for what this study's trials hold beyond their workloads."
    return told if excess.takes_bytes else ""


def lower_or_split(fitting: int, size: int, *, can_split: bool) -> str:
    if can_split and (micro_batch_size := chunk_size(size, fitting)):
        return f'Pass too_big="split" to train it as {describe_split(size, micro_batch_size)}.'
    return f"Allow a batch size of {fitting} or less."


def raise_the_budget(smallest: Candidate, budget_bytes: int | None, budget: DeviceBudget) -> str:
    if budget_bytes is None or (budget.has_cache and budget_bytes > budget.most_bytes):
        return f"hb.explain(work, {smallest.batch_size}) shows what bf16, checkpointing and more would give."
    what = f"Batch {smallest.batch_size}{', split,' if smallest.micro_batch_size else ''}"
    return f"{what} would fit in a budget of {format_budget(budget_bytes)}."


def cannot_be_split(has_batch_norm: bool, fitting: int) -> str:
    smallest = "the two samples that BatchNorm needs" if has_batch_norm else "a micro-batch"
    return (
        f"It cannot be split, since the whole batch and the gradients leave no room for {smallest}: "
        f"allow a batch size of {fitting} or less."
    )


def split_is_refused(found: Comparison) -> str:
    if found.obstacle:
        return (
            f"It is not split, since {found.obstacle}. If the batch cannot be sliced on its first axis, give "
            'the workload split=; too_big="inexact_split" splits it unchecked.'
        )
    return (
        f"A split would change the loss, which couples the samples of a batch: {found.difference}. "
        'Give a mean over tokens weight=, or accept the change with too_big="inexact_split".'
    )


def why_inexact(found: Comparison) -> str:
    """Empty for a split that is exact."""
    causes = [
        found.difference,
        found.obstacle and f"it could not be compared with the whole batch, since {found.obstacle}",
        found.batch_norm and f"{found.batch_norm} takes its statistics from each micro-batch",
    ]
    return "; ".join(filter(None, causes))


def validation_does_not_fit(
    size: int, need_bytes: int, budget: DeviceBudget, fitting: int, growth: str
) -> str:
    fix = 'Give eval_data that batch size, or pass too_big="shrink".' if fitting else _fix_validation(growth)
    return sentences(_validation_shortfall(size, need_bytes, budget, fitting), growth, fix)


def validation_is_not_lowered(
    size: int, need_bytes: int, budget: DeviceBudget, fitting: int, difference: str
) -> str:
    return (
        f"{_validation_shortfall(size, need_bytes, budget, fitting)} A lower size would change its result "
        f"({difference}), so validate every trial at one batch size of {fitting} or less."
    )


def no_validation_fits(allowed_bytes: int, growth: str) -> str:
    lead = f"Training fits, but validation does not fit in {format_bytes(allowed_bytes)} at any batch size."
    return sentences(lead, growth, _fix_validation(growth))


def leaves_a_graph(size_bytes: int) -> str:
    return (
        f"Validation ends with a graph of {format_bytes(size_bytes)}, which a loop's variable keeps alive "
        "through the next epoch of training. If your loop lets it go, pass keeps_outputs=False."
    )


def in_its_terms(growth: str, workload: WorkloadInfo) -> str:
    """The steps of a workload that only predicts are run, and their growth is stored, as training's are."""
    return growth.replace("Training", "Prediction", 1) if workload.only_predicts else growth


def growth_is_not_counted(growth: str, argument: str) -> str:
    return (
        f"{growth} The limit does not allow for that, since the number of samples is unknown. "
        f"Pass a data set as {argument}=. Or: {FIX_FOR_GROWTH}"
    )


def may_fragment(size: int, eval_size: int, allowed_bytes: int) -> str:
    return (
        f"Training at batch {size} and validation at {eval_size} differ in shape, and do not fit side by "
        f"side in {format_bytes(allowed_bytes)}. They passed in turns, but CUDA's cache can fragment in a "
        "later epoch and run out of memory. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or call "
        "torch.cuda.empty_cache() before and after each validation."
    )


def timed_beside_others(budget: DeviceBudget) -> str:
    return (
        f"Other processes were using {budget.device} while steps were timed, so these speeds may be too low, "
        "and those times are not stored. Time them again when it is idle."
    )


def lowered_by_others(crowded: DeviceBudget, decided: str) -> str:
    return (
        f"Other processes hold {format_bytes(crowded.others_bytes)} of {crowded.device}, so {decided} "
        "End them, or pass a budget= to wait for that much."
    )


def _validation_shortfall(size: int, need_bytes: int, budget: DeviceBudget, fitting: int) -> str:
    return f"validation at batch {size} {_needs(need_bytes, budget)}; {_fitting(fitting)}"


def _fix_validation(growth: str) -> str:
    return FIX_FOR_GROWTH if growth else "Validate on smaller samples."


def _fitting(size: int) -> str:
    return f"{size} fits." if size else "no batch size fits."


def _needs(need_bytes: int, budget: DeviceBudget) -> str:
    need, allowed = format_bytes(need_bytes), format_bytes(budget.allowed_bytes)
    return f"needs {f'just over {need}' if need == allowed else need} and {allowed} is allowed"
