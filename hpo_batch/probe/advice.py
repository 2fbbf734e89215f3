"""Say why a batch was refused, lowered or split, and what would fit."""

import math

from hpo_batch.probe.search import SearchResult
from hpo_batch.units import format_bytes, unit_for
from hpo_batch.workload.accumulation import chunk_size


def shortfall(finding: SearchResult, size: int, need_bytes: int, allowed_bytes: int) -> str:
    """As in "batch 128 needs 14.2 GiB and 11.4 GiB is allowed (weights 0.5, ...). 96 fits."."""
    fitting = f"{finding.max_batch} fits." if finding.max_batch else "No batch size fits."
    if finding.bound == "kernel" and finding.wall:
        reason = finding.wall.message.partition("\n")[0].rstrip(".")
        return f"batch {finding.wall.batch_size} fails ({reason}). {fitting}"
    if getattr(finding.wall, "outcome", None) == "late_oom":
        assert finding.wall is not None
        return f"batch {finding.wall.batch_size} once ran out of memory later in training. {fitting}"
    unit_bytes = unit_for(need_bytes)[1]
    parts = finding.curve.breakdown(size, need_bytes).items()
    where = ", ".join(
        f"{part} {amount / unit_bytes:.1f}"
        for part, amount in parts
        if amount > unit_bytes / 20 or part != "other"
    )
    need, allowed = format_bytes(need_bytes), format_bytes(allowed_bytes)
    need = f"just over {need}" if need == allowed else need
    return f"batch {size} needs {need} and {allowed} is allowed ({where}). {fitting}"


def cure(finding: SearchResult, size: int, *, can_split: bool, need_bytes: int) -> str:
    if not finding.max_batch:
        return f"Use a smaller model, or a budget above {format_bytes(max(need_bytes, finding.peak_bytes))}."
    if can_split and (chunk := chunk_size(size, finding.max_batch)):
        return f'Pass too_big="split" to train it as {chunks_in_words(size, chunk)}.'
    return f"Allow a batch size of {finding.max_batch} or less."


def chunks_in_words(size: int, chunk: int) -> str:
    count = math.ceil(size / chunk)
    return f"{count} x {chunk}" if size % chunk == 0 else f"{count} chunks of at most {chunk}"
