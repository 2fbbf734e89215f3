"""The calls that an objective makes before it trains."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, get_args
from weakref import WeakKeyDictionary, ref

from optuna import Trial, TrialPruned
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.trial import BaseTrial, FixedTrial, FrozenTrial
from torch import nn

from hpo_batch.decision import Decision
from hpo_batch.errors import DoesNotFit, UsageError, warn
from hpo_batch.probe.plan import Plan
from hpo_batch.probe.prober import Prober, checked_prober
from hpo_batch.probe.request import Request
from hpo_batch.records import Origin, Remedy
from hpo_batch.step.checkpointing import checkpoint_blocks, undo_checkpointing
from hpo_batch.step.workload import Workload
from hpo_batch.study import internals, retry, trial_end
from hpo_batch.study.agreement import Agreement
from hpo_batch.study.attrs import INEXACT_SPLIT, OUTCOME, SIGNATURE
from hpo_batch.study.internals import RunningTrial
from hpo_batch.study.overruns import allowing_for_excess
from hpo_batch.study.ranks import PrunedWithRanks, Ranks, together
from hpo_batch.study.sizes import multiples_among, sizes_to_shrink_to, sizes_up_to
from hpo_batch.study.trained_size import record_size
from hpo_batch.study.trial_probe import TrialProbes, admissions, public_attrs
from hpo_batch.units import positive_int

TooBig = Literal["prune"] | Remedy | Sequence[Literal["prune"] | Remedy]

# Told of a refusal that has no Optuna trial to prune. Ray Tune's integration ends its own trial with it.
on_refusal: list[Callable[[str], None]] = []
# The trial for which a check last switched checkpointing on in a model.
_checkpointed_for: WeakKeyDictionary[nn.Module, ref[BaseTrial]] = WeakKeyDictionary()


def check(
    trial: BaseTrial | None,
    work: Workload,
    batch_size: int,
    too_big: TooBig = "prune",
    prober: Prober | None = None,
) -> Plan:
    """Make sure that ``work`` fits at ``batch_size``, and return how to train it.

    With a ``TorchDistributedTrial``, or with ``parallel=`` where a process group is live, every rank must
    call it. All get the smallest of their answers, or the same kind of error.

    Args:
        trial: The objective's trial, or ``None`` outside a study.
        work: The training step.
        batch_size: The size wanted. Nothing larger is probed.
        too_big: If it does not fit, ``"prune"`` the trial, ``"shrink"`` the batch to the largest that fits,
            or ``"split"`` it into micro-batches whose gradients add up to the whole batch's. A split that
            would change the loss (a contrastive one, say) is refused, unless this is ``"inexact_split"``.
            ``"checkpoint"`` switches on activation checkpointing in as few of the model's repeated blocks as
            the batch needs. Several remedies, such as ``("split", "checkpoint", "shrink")``, are tried in
            order, and then checkpointing together with each of the others. If none does, it prunes.
        prober: The store, device and budget. The default is ``Prober()``.

    Raises:
        optuna.TrialPruned: No acceptable size fits.
        DoesNotFit: The same, when ``trial`` is ``None``.
        DeviceBusy: Other people's processes held the memory for longer than we wait.
    """
    return check_with_validation(trial, work, batch_size, too_big, prober)


def check_with_validation(
    trial: BaseTrial | None,
    work: Workload,
    batch_size: int,
    too_big: TooBig,
    prober: Prober | None,
    **validation: Any,
) -> Plan:
    """:func:`check` for a trainer, whose validation batch is known. `validation` goes into the request."""
    with _together(trial, work) as ranks:
        _check_arguments(trial, work)
        remedies = remedies_of(too_big)
        wanted = positive_int(batch_size, "batch_size")
        sizes = sizes_to_shrink_to(wanted, work) if "shrink" in remedies else range(wanted, wanted + 1)
        plan = _admit(trial, work, sizes, remedies, checked_prober(prober), ranks, **validation)
    return _refreshing(trial, plan)


def suggest_batch(
    trial: BaseTrial | None,
    work: Workload,
    low: int | None = None,
    high: int | None = None,
    *,
    step: int = 1,
    log: bool = False,
    choices: Iterable[int] | None = None,
    name: str = "batch_size",
    too_big: TooBig = "shrink",
    prober: Prober | None = None,
) -> Plan:
    """Suggest a batch size that fits, from ``low`` to ``high`` as ``suggest_int`` does, or from ``choices``.

    The sampler chooses ``<name>_request`` from a range that never changes. The largest allowed value up to
    the request that fits is recorded as ``name``, so ``best_params`` holds what really trained. A value
    fixed under ``name`` is never lowered. With ``trial=None`` the request is the largest allowed value.
    The other arguments and the errors are those of :func:`check`.
    """
    with _together(trial, work) as ranks:
        _check_arguments(trial, work)
        remedies = remedies_of(too_big)
        prober, own = checked_prober(prober), internals.own_trial(trial)
        allowed = _distribution(low, high, step, log, choices)
        choose = partial(_sizes_for, own, work, name, allowed)
        if ranks:  # the first has the study
            may_choose = not ranks.rank or isinstance(own, Trial)
            sizes, is_fixed = ranks.each(lambda: choose() if may_choose else ((), False))[0]
        else:
            sizes, is_fixed = choose()
        note = ""
        if is_fixed and "shrink" in remedies:
            fix = f"fix {name}_request to allow that"
            note = f" {name}={sizes[0]} was fixed for this trial, so it is not lowered; {fix}."
        plan = _admit(
            trial, work, sizes if "shrink" in remedies else sizes[-1:], remedies, prober, ranks, note
        )
        if not (is_fixed or own is None or isinstance(own, FixedTrial | FrozenTrial)):
            record_size(own, name, plan.batch_size, allowed)
        if isinstance(own, Trial) and not (is_fixed or _is_derived(own, name)):
            retry.note_derived(RunningTrial.of_live(own), name, sizes[-1])
    return _refreshing(trial, plan)


def _sizes_for(
    trial: BaseTrial | None,
    work: Workload,
    name: str,
    allowed: IntDistribution | CategoricalDistribution,
) -> tuple[Sequence[int], bool]:
    """The allowed sizes up to the trial's request, and whether the size was fixed for this trial."""
    request, given = f"{name}_request", {} if trial is None else internals.given_params(trial)
    if name not in given:
        sizes = sizes_up_to(_suggest(trial, request, allowed), allowed, request)
        return multiples_among(sizes, allowed, work.multiple_of) if work.multiple_of > 1 else sizes, False
    wanted = positive_int(given[name], f"The enqueued {name!r}")
    if isinstance(trial, Trial):
        if request not in given and internals.contains(allowed, wanted):
            RunningTrial.of_live(trial).set_param(request, wanted, allowed)
        _suggest(trial, request, allowed)
        if _is_derived(trial, name):  # by an earlier check, or for the trial that Optuna retries
            sizes = sizes_up_to(wanted, allowed, name)
            return [size for size in sizes if size % work.multiple_of == 0] or sizes, False
        record_size(trial, name, wanted, allowed)
    return [wanted], True


def _is_derived(trial: Trial, name: str) -> bool:
    """Whether we chose this parameter's value ourselves, and so may lower it."""
    return name in retry.derived_sizes(RunningTrial.of_live(trial))


def _admit(
    trial: BaseTrial | None,
    work: Workload,
    sizes: Sequence[int],
    remedies: tuple[Remedy, ...],
    prober: Prober,
    ranks: Ranks | None,
    refusal_note: str = "",
    **validation: Any,
) -> Plan:
    own, guarded = internals.own_trial(trial), admissions.get()
    _undo_for_another_trial(work.model, trial)
    request = Request(
        sizes=sizes,
        remedies=remedies,
        may_lower_validation=bool(remedies),
        **validation,
        owner=None if trial is None or isinstance(own, Trial) else trial_end.owner_of_studyless(trial),
    )
    refusal: type[Exception] = DoesNotFit if trial is None else TrialPruned
    settle, origin = partial(_settle_alone, request), Origin()
    if ranks:
        prober = prober._for_rank()
        agreement = Agreement(ranks, own, work, request, prober)
        settle, origin = partial(agreement.settle), agreement.origin
        request = agreement.request
        refusal = PrunedWithRanks if trial is None and agreement.has_trial else refusal
    if isinstance(own, Trial):
        probes = TrialProbes(RunningTrial.of_live(own), prober, "check")
        with probes.noting_busy(), probes.timed():
            decision = settle(lambda asked: probes.ask(work, asked, own.params))
        with trial_end.owner_of(probes.trial).checking:  # its other threads may be checking too
            probes.conclude(decision, "" if decision.candidate else refusal_note)
    else:
        decision = settle(partial(allowing_for_excess, lambda asked: prober._answer(work, asked, origin)))
        if guarded and decision.candidate:
            guarded.add(decision, prober)
        if own is not None:
            _mark_studyless(own, decision)
    if decision.candidate is None:
        for end_trial in on_refusal if refusal is DoesNotFit else ():
            end_trial(decision.message)
        raise refusal(decision.message + refusal_note)
    if (
        decision.inexact_split
        and not request.may_split_inexactly
        and _is_first_with(decision.inexact_split, own)
    ):
        warn(f"A split batch is not the same training as a whole one: {decision.inexact_split}.")
    if decision.checkpointed_blocks:
        assert isinstance(work.model, nn.Module)
        checkpoint_blocks(work.model, decision.checkpointed_blocks)
        if trial is not None:
            _checkpointed_for[work.model] = ref(trial)
    return prober._plan(work, request, decision)


def _undo_for_another_trial(model: object, trial: BaseTrial | None) -> None:
    """Trials may share a model. In one trial, or outside a study, an earlier plan may still be in use."""
    if (
        isinstance(model, nn.Module)
        and model in _checkpointed_for
        and (trial is None or _checkpointed_for[model]() is not trial)
    ):
        del _checkpointed_for[model]
        undo_checkpointing(model)


def _is_first_with(cause: str, trial: BaseTrial | None) -> bool:
    if not isinstance(trial, Trial):
        return True
    others = (other for other in trial.study.get_trials(deepcopy=False) if other.number != trial.number)
    return not any(other.user_attrs.get(INEXACT_SPLIT) == cause for other in others)


def _settle_alone(request: Request, ask: Callable[[Request], Decision]) -> Decision:
    return ask(request)


def _together(trial: object, work: object) -> AbstractContextManager[Ranks | None]:
    return together(trial, getattr(work, "parallel", None) is not None)


def _refreshing(trial: BaseTrial | None, plan: Plan) -> Plan:
    """Any call makes a ``TorchDistributedTrial`` fetch what rank 0 has written."""
    if trial is not None and internals.group_of(trial) is not None:
        trial.set_user_attr(SIGNATURE, plan.limit.signature)
    return plan


def _mark_studyless(trial: BaseTrial, decision: Decision) -> None:
    """A ``FixedTrial``, or ``study.best_trial`` run once more."""
    for key, value in {OUTCOME: decision.outcome, **public_attrs(decision, trial.user_attrs)}.items():
        trial.set_user_attr(key, value)
    if internals.HAS_CONSTRAINTS and internals.CONSTRAINT not in trial.constraints:
        trial.set_constraint(internals.CONSTRAINT, decision.constraint)


def _suggest(
    trial: BaseTrial | None, name: str, allowed: IntDistribution | CategoricalDistribution
) -> object:
    if isinstance(allowed, IntDistribution):
        if trial is None:
            return allowed.high
        return trial.suggest_int(name, allowed.low, allowed.high, step=allowed.step, log=allowed.log)
    if trial is None:
        return max(positive_int(choice, name) for choice in allowed.choices)
    return trial.suggest_categorical(name, allowed.choices)


def _distribution(
    low: int | None, high: int | None, step: int, log: bool, choices: Iterable[int] | None
) -> IntDistribution | CategoricalDistribution:
    if choices is not None:
        if (low, high, step, log) != (None, None, 1, False):
            raise UsageError("Pass either choices, or low and high with step or log; not both.")
        if not isinstance(choices, Iterable) or not (listed := list(choices)):
            raise UsageError(f"choices must list at least one batch size, not {choices!r}.")
        return CategoricalDistribution([positive_int(choice, "Each of choices") for choice in listed])
    if low is None or high is None:
        raise UsageError("suggest_batch needs both low and high, or choices=[...].")
    low, high, step = positive_int(low, "low"), positive_int(high, "high"), positive_int(step, "step")
    if low > high:
        raise UsageError(f"low={low} is above high={high}. Swap them.")
    if log and step != 1:
        raise UsageError("Optuna cannot combine log=True with a step. List the sizes in choices=[...].")
    return IntDistribution(low, high, log=log, step=step)


def _check_arguments(trial: object, work: object) -> None:
    if trial is not None and not isinstance(trial, BaseTrial):
        raise UsageError(
            f"trial must be the objective's trial, or None outside a study, not a {type(trial).__name__}."
        )
    if not isinstance(work, Workload):
        raise UsageError(f"work must be a hb.Workload(model, data, ...), not a {type(work).__name__}.")


def remedies_of(too_big: object) -> tuple[Remedy, ...]:
    """In order. Pruning is what is left when no remedy does, so it is none.

    >>> remedies_of("prune"), remedies_of(["split", "checkpoint", "prune"])
    ((), ('split', 'checkpoint'))
    """
    names: list[Any] = list(too_big) if isinstance(too_big, list | tuple) else [too_big]
    if names[-1:] == ["prune"]:
        names.pop()
    if not all(name in get_args(Remedy) for name in names):
        raise UsageError(
            'too_big must be "prune", "shrink", "split", "inexact_split" or "checkpoint", or a list of them '
            f'in the order in which to try them, with "prune" last if at all. It is {too_big!r}.'
        )
    return tuple(dict.fromkeys(names))


def may_split(too_big: TooBig) -> bool:
    return Request(remedies=remedies_of(too_big)).split
