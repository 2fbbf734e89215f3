"""The batch sizes that a trial may be lowered to."""

from collections.abc import Sequence, Sized

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from torch import nn
from torch.utils.data import DataLoader

from hpo_batch._torch.compat import batch_norms
from hpo_batch.errors import UsageError
from hpo_batch.step.workload import Workload
from hpo_batch.units import positive_int


def sizes_up_to(wanted: object, distribution: BaseDistribution, name: str) -> Sequence[int]:
    """The allowed sizes, ascending and ending with ``wanted``, which may have been enqueued off the range.

    >>> list(sizes_up_to(48, IntDistribution(16, 128, step=16), "batch_size"))
    [16, 32, 48]
    """
    if not isinstance(distribution, IntDistribution | CategoricalDistribution):
        raise UsageError(f"The batch size {name!r} must come from suggest_int or suggest_categorical.")
    last = positive_int(wanted, f"The batch size {name!r}")
    if isinstance(distribution, CategoricalDistribution):
        choices = {positive_int(choice, f"Each choice of {name!r}") for choice in distribution.choices}
        return [*sorted(size for size in choices if size < last), last]
    sizes = range(positive_int(distribution.low, f"The low end of {name!r}"), last + 1, distribution.step)
    return sizes if last in sizes else [*sizes, last]


def multiples_among(
    sizes: Sequence[int], distribution: IntDistribution | CategoricalDistribution, multiple: int
) -> Sequence[int]:
    """The sizes that are multiples or, if there are none, the smallest multiple that the distribution has.

    >>> multiples_among(range(4, 20), IntDistribution(4, 64), 8)
    [8, 16]
    >>> multiples_among([4], IntDistribution(4, 64), 8)
    [8]
    """
    if found := [size for size in sizes if size % multiple == 0]:
        return found
    largest = distribution.high if isinstance(distribution, IntDistribution) else max(distribution.choices)  # type: ignore[type-var]
    return [size for size in sizes_up_to(largest, distribution, "") if size % multiple == 0][:1] or sizes


def sizes_to_shrink_to(wanted: int, work: Workload) -> Sequence[int]:
    """All up to ``wanted``, but for those that end an epoch on a lone sample, on which BatchNorm raises."""
    data, sizes = work.data, range(1, wanted + 1)
    if isinstance(data, DataLoader):
        data = None if data.drop_last else data.dataset
    if not (isinstance(data, Sized) and isinstance(work.model, nn.Module) and batch_norms(work.model)):
        return sizes
    length = len(data)
    return [size for size in sizes if size == wanted or length % size != 1]
