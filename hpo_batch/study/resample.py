"""Draws a trial's parameters until they fit."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from optuna import TrialPruned
from optuna.distributions import BaseDistribution
from optuna.samplers import RandomSampler

from hpo_batch.decision import Decision
from hpo_batch.errors import DeviceBusy
from hpo_batch.step.workload import Workload
from hpo_batch.study import history, retry
from hpo_batch.study.internals import contains, is_asked_by_ray_tune
from hpo_batch.study.ranks import is_a_rank
from hpo_batch.study.trial_probe import TrialProbes, admissions, out_of_memory_while_building
from hpo_batch.study.workload_fn import DraftTrial, Draw, WorkloadFn

# The first few draws are the wrapped sampler's. Where 85% of a space is too big, all fail in 0.6% of trials.
_DRAWS_BY_SAMPLER = 4
_DRAWS = 32


@dataclass
class Proposal:
    """One set of parameters, and what became of it."""

    joint: dict[str, Any]  # the sampler's relative parameters, also those that the workload does not use
    trial: DraftTrial
    decision: Decision | None = None
    refusal: str = ""  # why there is no decision
    ran_out: bool = False  # building the model ran out of memory

    @property
    def fits(self) -> bool:
        return self.decision is not None and self.decision.candidate is not None


@dataclass
class Resampler:
    """The search for one trial's parameters. ``propose`` and ``draw`` ask the wrapped sampler."""

    workload_fn: WorkloadFn
    probes: TrialProbes
    space: dict[str, BaseDistribution]
    propose: Callable[[], dict[str, Any]]
    draw: Draw

    def __post_init__(self) -> None:
        self._trial = self.probes.trial
        self._settled = self._trial.settled_params
        self._refused: set[str] = set()
        self._wanted_before = retry.derived_sizes(self._trial)  # by the trial that this one retries
        # Optuna's retry inherits a size that we chose. Only a guard asks before the objective has read it.
        name = str(self.workload_fn.batch_size)
        is_inherited = name in self._wanted_before and name in self._trial.frozen.params
        if is_inherited and admissions.get() is not None and not is_a_rank():
            self._wanted_before = {**self._wanted_before, name: self._settled.pop(name)}

    def first_that_fits(self) -> Proposal:
        """The first proposal that fits. Raises ``TrialPruned`` when the draws run out."""
        first = latest = self._try(self.propose(), self.draw, is_samplers=True)
        # Seeded by the proposal, so that a study repeats exactly when its own sampler does.
        seed = zlib.crc32(repr((self._trial.frozen.number, first.trial.drawn, first.joint)).encode())
        at_random = partial(RandomSampler(seed).sample_independent, self._trial.study, self._trial.frozen)
        has_alternatives = bool(first.trial.drawn.keys() - {self.workload_fn.batch_size})
        while not latest.fits and has_alternatives and self.probes.redraws + 1 < _DRAWS:
            self.probes.redraws += 1
            if self.probes.redraws < _DRAWS_BY_SAMPLER:
                latest = self._try(self.propose(), self.draw, is_samplers=True)
            else:
                latest = self._try(first.joint, at_random, is_samplers=False)
        chosen = latest if latest.fits else first
        if not chosen.fits:
            self._write_params(chosen)
        if chosen.decision is not None:
            self.probes.conclude(chosen.decision)
        elif chosen.ran_out:
            self.probes.save(outcome="too_big", message=chosen.refusal, is_fact=False)
        if not chosen.fits:
            if is_asked_by_ray_tune():
                return chosen
            raise TrialPruned(chosen.decision.message if chosen.decision else chosen.refusal)
        if chosen.decision and (name := str(self.workload_fn.batch_size)) in chosen.trial.drawn:
            retry.note_derived(self._trial, name, chosen.decision.asked_batch)
            if name in self._trial.frozen.params:
                self._trial.replace_param(name, chosen.trial.drawn[name], chosen.trial.distributions[name])
        return chosen

    def _try(self, joint: dict[str, Any], draw: Draw, *, is_samplers: bool) -> Proposal:
        proposal = Proposal(joint, self._draft({**joint, **self._wanted_before} if is_samplers else {}, draw))
        # A sampler learns from how far a point overshoots, which a forecast does not tell. For TPE the
        # first proposal is enough; GP would repeat each one that it heard nothing of.
        informs_sampler = is_samplers and (
            not self.probes.redraws or history.is_gp(self._trial.study.sampler)
        )
        self.probes.memo = {}  # for this proposal alone, which is built again if its batch is lowered
        try:
            self._judge(proposal, forecast_first=self.probes.redraws > 0 and not informs_sampler)
            proposed, wanted = joint | proposal.trial.params, proposal.decision
            self._lower(proposal, draw)
        except TrialPruned as unwanted:  # the workload's own way to reject a combination
            return Proposal(joint, proposal.trial, refusal=str(unwanted))
        except DeviceBusy:
            raise
        except Exception as error:
            if not (refusal := out_of_memory_while_building(error)):
                self._write_params(proposal)  # so that the failed trial shows what failed
                raise
            return Proposal(joint, proposal.trial, refusal=refusal, ran_out=True)
        if informs_sampler and wanted and wanted.is_fact and wanted.outcome != "fits":
            history.set_aside(self._trial, proposed, None if wanted.candidate else wanted.need_bytes)
        return proposal

    def _judge(self, proposal: Proposal, *, forecast_first: bool) -> None:
        trial = proposal.trial

        def ask(work: Workload) -> Decision | None:
            sizes = self.workload_fn.sizes(trial)
            model = repr([item for item in trial.drawn.items() if item[0] != self.workload_fn.batch_size])
            if model in self._refused:
                return None
            is_promising = not forecast_first or self.probes.is_promising(work, sizes[0])
            decision = self.probes.ask_for_sampler(work, sizes, trial.params) if is_promising else None
            if decision is None or not decision.candidate:
                self._refused.add(model)
            return decision

        with self.probes.timed():
            proposal.decision = self.workload_fn.use(trial, ask)

    def _lower(self, proposal: Proposal, draw: Draw) -> None:
        """Build again at the lowered size, since the step may depend on it: a token budget, say."""
        wanted = proposal.decision
        while (found := proposal.decision) and found.outcome == "shrunk":
            lowered = {**proposal.trial.drawn, str(self.workload_fn.batch_size): found.micro_batch_size}
            proposal.trial = self._draft(lowered, draw)
            self._judge(proposal, forecast_first=False)
        if wanted and found and found.candidate and found is not wanted:
            size = found.micro_batch_size
            message = (
                wanted.message if size == wanted.micro_batch_size else f"The batch is lowered to {size}."
            )
            proposal.decision = replace(
                found,
                outcome="shrunk",
                asked_batch=wanted.asked_batch,
                wanted_bytes=wanted.wanted_bytes,
                message=message,
            )

    def _draft(self, preferred: dict[str, Any], draw: Draw) -> DraftTrial:
        def value_for(name: str, distribution: BaseDistribution) -> Any:
            is_usable = name in preferred and contains(distribution, preferred[name])
            return preferred[name] if is_usable else draw(name, distribution)

        return DraftTrial(self._trial, self._settled, value_for)

    def _write_params(self, proposal: Proposal) -> None:
        """Set all values on the trial: TPE stops sampling jointly any parameter that a pruned one lacks."""
        values = proposal.joint | proposal.trial.params
        for name, distribution in (self.space | proposal.trial.distributions).items():
            if name in values:
                self._trial.set_param(name, values[name], distribution)
