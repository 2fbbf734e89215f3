"""Say why a batch was refused, lowered or split, and what would fit."""

import math

from hpo_batch.memory.excess import Excess
from hpo_batch.probe.comparison import Comparison
from hpo_batch.probe.search import SearchResult
from hpo_batch.units import format_bytes, unit_for
from hpo_batch.workload.accumulation import chunk_size

_FIX_FOR_GROWTH = "Move what it collects to the host, or reduce it in each step."


def sentences(*parts: str) -> str:
    return " ".join(part for part in parts if part)


def shortfall(result: SearchResult, size: int, need_bytes: int, allowed_bytes: int) -> str:
    """As in "batch 128 needs 14.2 GiB and 11.4 GiB is allowed (weights 0.5, ...). 96 fits."."""
    fitting = f"{result.max_batch} fits." if result.max_batch else "No batch size fits."
    failure = result.first_failure
    if failure and result.bound == "kernel":
        reason = failure.message.partition("\n")[0].rstrip(".")
        return f"batch {failure.batch_size} fails ({reason}). {fitting}"
    if failure and failure.outcome == "late_oom":
        return f"batch {failure.batch_size} once ran out of memory later in training. {fitting}"
    unit_bytes = unit_for(need_bytes)[1]
    shown = {
        part: f"{amount / unit_bytes:.1f}"
        for part, amount in result.curve.breakdown(size, need_bytes).items()
    }
    where = ", ".join(
        f"{part} {amount}" for part, amount in shown.items() if (part, amount) != ("other", "0.0")
    )
    return f"batch {size} {_needs(need_bytes, allowed_bytes)} ({where}). {fitting}"


def allows_for(excess: Excess) -> str:
    told = "The rest of the budget is for what this study's trials hold beyond their workloads."
    return told if excess.takes_bytes else ""


def fix(result: SearchResult, size: int, *, can_split: bool) -> str:
    if not result.max_batch:
        return ""
    if can_split and (micro_batch_size := chunk_size(size, result.max_batch)):
        return f'Pass too_big="split" to train it as {micro_batches(size, micro_batch_size)}.'
    return f"Allow a batch size of {result.max_batch} or less."


def cannot_be_split(has_batch_norm: bool) -> str:
    smallest = "a micro-batch of the two that BatchNorm needs" if has_batch_norm else "a micro-batch"
    return (
        f"It cannot be split: the whole batch and the gradients leave no room for {smallest}. "
        "Use a smaller batch."
    )


def split_is_refused(found: Comparison) -> str:
    if found.obstacle:
        return (
            f"It is not split, since its micro-batches could not be compared with it: {found.obstacle}. "
            "If the batch cannot be sliced on its first axis, give the workload split= and weight=. "
            'To split it unchecked, pass too_big="inexact_split".'
        )
    return (
        f"It is not split, since that would change the loss: {found.difference}. The loss couples the "
        "samples of a batch, as a contrastive or ranking loss and the log of a mean do. If it is a mean over "
        "tokens, give the workload weight=, and if the batch cannot be sliced on its first axis, split=. "
        'Otherwise use a smaller batch, or accept the change with too_big="inexact_split".'
    )


def why_inexact(found: Comparison) -> str:
    """Empty for a split that is exact."""
    causes = [
        found.difference,
        found.obstacle and f"it could not be compared with the whole batch, since {found.obstacle}",
        found.batch_norm and f"{found.batch_norm} takes its statistics from each micro-batch",
    ]
    return "; ".join(filter(None, causes))


def validation_is_not_lowered(size: int, fitting: int, allowed_bytes: int, difference: str) -> str:
    return (
        f"validation at batch {size} does not fit in {format_bytes(allowed_bytes)}, and a lower size would "
        f"change its result: {difference}. {fitting} fits. To keep the scores comparable, validate every "
        f"trial at one batch size of {fitting} or less: set it on the loader (eval_data=) or the trainer."
    )


def micro_batches(size: int, micro_batch_size: int) -> str:
    count = math.ceil(size / micro_batch_size)
    if size % micro_batch_size:
        return f"{count} micro-batches of at most {micro_batch_size}"
    return f"{count} x {micro_batch_size}"


def validation_shortfall(size: int, need_bytes: int, allowed_bytes: int, fitting: int, growth: str) -> str:
    lead = f"validation at batch {size} {_needs(need_bytes, allowed_bytes)}."
    if fitting:
        return sentences(
            lead, growth, f'{fitting} fits. Give eval_data that batch size, or pass too_big="shrink".'
        )
    return sentences(lead, growth, _FIX_FOR_GROWTH if growth else "Validate on smaller samples.")


def no_validation_fits(allowed_bytes: int, growth: str) -> str:
    lead = f"Training fits, but validation does not fit in {format_bytes(allowed_bytes)} at any batch size."
    return sentences(lead, growth, _FIX_FOR_GROWTH if growth else "Validate on smaller samples.")


def growth_is_not_counted(growth: str) -> str:
    return (
        f"{growth} The limit does not allow for that, since the number of samples is unknown. "
        f"Pass the validation set as eval_data=. Or: {_FIX_FOR_GROWTH}"
    )


def may_fragment(size: int, eval_size: int, allowed_bytes: int) -> str:
    return (
        f"Training at batch {size} and validation at {eval_size} differ in shape, and do not fit side by "
        f"side in {format_bytes(allowed_bytes)}. They passed in turns, but CUDA's cache can fragment in a "
        "later epoch and run out of memory. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or call "
        "torch.cuda.empty_cache() before and after each validation."
    )


def lowered_by_others(device: str, others_bytes: int, decided: str) -> str:
    return (
        f"Other processes hold {format_bytes(others_bytes)} of {device}, so {decided} "
        "End them, or pass a budget= to wait for that much."
    )


def _needs(need_bytes: int, allowed_bytes: int) -> str:
    need, allowed = format_bytes(need_bytes), format_bytes(allowed_bytes)
    return f"needs {f'just over {need}' if need == allowed else need} and {allowed} is allowed"
