"""The batch sizes that a parameter's distribution allows."""

from collections.abc import Sequence

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from hpo_batch.errors import UsageError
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
