"""What one call has learned about one task, and how much of that may be shared."""

from dataclasses import dataclass, field

from hpo_batch.errors import WorkerLost, WorkloadError
from hpo_batch.memory.curve import Curve
from hpo_batch.probe.executor import BASE_SIZE
from hpo_batch.probe.search import Lost, SearchResult
from hpo_batch.records import Breakdown, Mode, Observation


@dataclass
class Notes:
    key: tuple[Mode, str]  # the mode and variant of its rows
    trusts_store: bool = True
    curve: Curve | None = None  # fitted by this call
    results: list[Observation | Lost] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)  # tracebacks, by size, of what may be bugs
    suspect: int = 0  # the smallest size at which the trace raises
    unvouched: set[int] = field(default_factory=set)  # sizes that no larger pass can speak for
    resident: Breakdown | None = None  # as real steps found it

    def concerns(self, seen: Observation) -> bool:
        """What a chunk needed late in training, a whole batch of that size will need too."""
        is_late_chunk = (seen.mode, seen.outcome) == ("split", "late_oom")
        return (seen.mode, seen.variant) == self.key or (is_late_chunk and self.key[0] == "train")

    def facts(self) -> list[Observation]:
        """An error counts as a limit only above a size that ran."""
        observations = [result for result in self.results if isinstance(result, Observation)]
        ran = [seen.batch_size for seen in observations if seen.tensor_bytes]
        return [
            seen
            for seen in observations
            if seen.batch_size not in self.errors or (ran and seen.batch_size > max(min(ran), BASE_SIZE))
        ]

    def raise_if_broken(self, finding: SearchResult) -> None:
        """An error at two samples is a bug and no limit. One at a single sample may be BatchNorm's."""
        by_size = {result.batch_size: result for result in self.results}
        smallest = by_size.get(BASE_SIZE) or by_size.get(1)
        is_plain_error = isinstance(smallest, Observation) and smallest.outcome == "kernel"
        if finding.max_batch >= (BASE_SIZE if is_plain_error else 1):
            return
        if smallest and smallest.batch_size in self.errors:
            size = smallest.batch_size
            raise WorkloadError(f"The workload raised at batch {size}:\n{self.errors[size]}")
        for result in (smallest, finding.wall):
            if isinstance(result, Lost):
                raise WorkerLost(f"At batch {result.batch_size}: {result.message}")
