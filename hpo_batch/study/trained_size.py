"""Records the batch size that trained as a parameter, so that Optuna's importances and plots credit it."""

from collections.abc import Sequence
from typing import cast

from optuna import Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BruteForceSampler
from optuna.trial import BaseTrial

from hpo_batch.errors import UsageError
from hpo_batch.study import history, internals
from hpo_batch.study.internals import RunningTrial


def record_size(
    trial: BaseTrial, name: str, size: int, allowed: IntDistribution | CategoricalDistribution
) -> None:
    """Store the size under a distribution that all trials share, as the importance evaluators require."""
    if not isinstance(trial, Trial):
        trial.suggest_int(name, size, size)
        return
    earlier = (past.distributions.get(name) for past in reversed(trial.study.get_trials(deepcopy=False)))
    stored = _distribution(size, allowed, next(filter(None, earlier), None))
    if not internals.contains(stored, size):
        raise UsageError(
            f"This study stores {name!r} as {stored}, which cannot hold {size}. "
            "Pass the same choices= as before, or another name=."
        )
    if isinstance(stored, IntDistribution) and internals.is_or_wraps(trial.study.sampler, BruteForceSampler):
        # BruteForceSampler would repeat each point until every size in the range had trained there.
        stored = IntDistribution(size, size, log=stored.log)
    running = RunningTrial.of_live(trial)
    history.hide_from_sampler(running, name)
    running.replace_param(name, size, stored)


def _distribution(
    size: int, allowed: IntDistribution | CategoricalDistribution, earlier: BaseDistribution | None
) -> BaseDistribution:
    """A range rather than choices or steps, since an enqueued size may lie between them.

    >>> _distribution(100, CategoricalDistribution([64, 8, 256]), None)
    IntDistribution(high=256, log=True, low=8, step=1)
    """
    if isinstance(allowed, IntDistribution):
        sizes, log = [allowed.low, allowed.high, size], allowed.log
    else:
        sizes, log = [*cast(Sequence[int], allowed.choices), size], True
    if earlier is None:
        return IntDistribution(min(sizes), max(sizes), log=log)
    # A storage takes only the kind of distribution that the study began with, perhaps without us.
    if not isinstance(earlier, IntDistribution):
        return earlier
    if earlier.low <= min(sizes) and max(sizes) <= earlier.high and internals.contains(earlier, size):
        return earlier
    return IntDistribution(min(*sizes, earlier.low), max(*sizes, earlier.high), log=earlier.log)
