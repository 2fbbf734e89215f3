"""Ranks that check together: each probes its own device, and all take the smallest answer."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from optuna.trial import BaseTrial, Trial

from hpo_batch.decision import Decision
from hpo_batch.device import nccl
from hpo_batch.errors import UsageError, warn
from hpo_batch.memory.excess import Excess
from hpo_batch.probe.prober import Prober
from hpo_batch.probe.request import Request
from hpo_batch.records import Origin, Remedy
from hpo_batch.scheduler import reservations
from hpo_batch.step.workload import Workload
from hpo_batch.study.overruns import excess_of
from hpo_batch.study.ranks import Ranks
from hpo_batch.study.trial_probe import admissions

_REASONS = (
    "outcome",
    "need_bytes",
    "wanted_bytes",
    "message",
    "is_fact",
    "inexact_split",
)


@dataclass(frozen=True, kw_only=True)
class _Member:
    """What a rank tells the others before any of them probes."""

    place: tuple[str, str]  # the same for ranks that share a device
    has_nccl: bool
    smallest: tuple[int, tuple[Remedy, ...]]  # the least batch that it accepts, and its remedies
    has_trial: bool
    is_guarded: bool
    origin: Origin
    excess: Excess


class Agreement:
    """One check on every rank. Making it is a collective too.

    Attributes:
        origin: The trial of the first rank.
        has_trial: Whether any rank has one.
        request: This rank's, with what it has learned of the others.
    """

    def __init__(
        self, ranks: Ranks, trial: BaseTrial | None, work: Workload, request: Request, prober: Prober
    ) -> None:
        assert request.sizes
        device, guarded, live = prober._open_device(), admissions.get(), isinstance(trial, Trial) and trial
        own = _Member(
            place=(socket.gethostname(), device.identity()),
            has_nccl=device.has_cache and nccl.is_live(),
            smallest=(request.sizes[0], request.remedies),
            has_trial=trial is not None,
            is_guarded=guarded is not None,
            origin=Origin(study=live.study.study_name, trial=live.number, params=live.params)
            if live
            else Origin(),
            excess=excess_of(live.study) if live else Excess(),
        )
        members = ranks.each(lambda: own)
        if guarded:
            guarded.ranks, guarded.guards_all_ranks = ranks, all(member.is_guarded for member in members)
        _check_members(members, work)
        is_live = ranks.is_world and all(member.has_nccl for member in members)
        self.origin, self.has_trial = members[0].origin, any(member.has_trial for member in members)
        self._ranks = ranks
        self.request = replace(
            request,
            excess=replace(members[0].excess, most_bytes=0),
            ranks_on_device=sum(member.place == own.place for member in members),
            nccl_bytes=ranks.each(partial(nccl.start, device))[ranks.rank] if is_live else None,
        )

    def settle(self, ask: Callable[[Request], Decision]) -> Decision:
        """This rank's plan at the sizes of the rank with the least room, with that rank's reasons.

        A rank with more room asks again, since a smaller size is not safe just because a larger one is.
        """
        own: Decision | None = None
        attempts: list[int] = []

        def answer(asked: Request) -> Decision:
            nonlocal own
            if own is None or _is_above(own, asked):
                _release(own)
                own = ask(asked)
                attempts.extend(own.limit.attempts)
            return own

        try:
            limiting = _lower_until_equal(self._ranks, self.request, answer)
        except BaseException:
            _release(own)
            raise
        assert own is not None
        limit = replace(limiting.limit, attempts=tuple(attempts))
        agreed = replace(own, limit=limit, **{name: getattr(limiting, name) for name in _REASONS})
        if not (own.candidate and limiting.candidate):
            _release(own)
            return replace(agreed, candidate=None, share=None)
        return replace(agreed, candidate=replace(own.candidate, eval_batch_size=limit.eval_batch or 0))


def _release(decision: Decision | None) -> None:
    if decision and decision.share:
        reservations.release_plan(decision.share.token)


def _lower_until_equal(ranks: Ranks, request: Request, answer: Callable[[Request], Decision]) -> Decision:
    limiting: Decision | None = None
    while True:
        decisions = ranks.each(partial(answer, request))
        eval_sizes = [_eval_size(each) for each in decisions]
        least: Decision = min(decisions, key=lambda each: (each.micro_batch_size, -each.constraint))
        size, eval_size = least.micro_batch_size, min(eval_sizes)
        is_equal = all(each.micro_batch_size == size for each in decisions)
        # A remedy may run collectives of its own, so all ranks take that of the one that needs the most.
        neediest = max(decisions, key=_remedy)
        if size and any(_remedy(each) != _remedy(neediest) for each in decisions):
            limiting = replace(neediest, message=f"Rank {decisions.index(neediest)}: {neediest.message}")
            option, blocks = _remedy(neediest)
            request = replace(request, first_option=option, fewest_blocks=blocks, most=0, most_eval=0)
            continue
        if limiting is None or size < limiting.micro_batch_size:
            rank = "" if is_equal or not least.message else f"Rank {decisions.index(least)}: "
            limiting = replace(least, message=rank + least.message)
        if not size:
            return limiting
        if is_equal and eval_size in (0, max(eval_sizes)):
            eval_batch = None if least.limit.eval_batch is None else eval_size
            return replace(limiting, limit=replace(limiting.limit, eval_batch=eval_batch))
        request = replace(request, most=size, most_eval=eval_size if is_equal else request.most_eval)


def _is_above(decision: Decision, request: Request) -> bool:
    is_larger = 0 < request.most < decision.micro_batch_size or 0 < request.most_eval < _eval_size(decision)
    return is_larger or _remedy(decision) < (request.first_option, request.fewest_blocks)


def _remedy(decision: Decision) -> tuple[int, int]:
    return decision.option, decision.checkpointed_blocks


def _eval_size(decision: Decision) -> int:
    return decision.candidate.eval_batch_size if decision.candidate else 0


def _check_members(members: list[_Member], work: Workload) -> None:
    places, count = [member.place for member in members], len(members)
    for rank, member in enumerate(members):
        if member.smallest != members[0].smallest:
            raise UsageError(
                f"Ranks 0 and {rank} ask for different batches, or differ in too_big=. Give all the same "
                "parameters, as optuna_integration.TorchDistributedTrial does."
            )
        if member.has_nccl and (first := places.index(member.place)) != rank:
            raise UsageError(
                f"Ranks {first} and {rank} probe the same GPU. Call torch.cuda.set_device(local_rank) before "
                "the check, or give each rank's Prober its own device=."
            )
    if work.parallel is None:
        warn(
            f"{count} ranks check together, and the workload describes one device: what DDP and NCCL "
            f"take is not counted. Give it parallel=hb.DDP({count}) or hb.FSDP({count}, wrap=...)."
        )
    elif work.parallel.world_size > count:
        raise UsageError(
            f"The workload has parallel=hb.{work.parallel!r}, and {count} ranks check together. Give it "
            "torch.distributed.get_world_size(), or ask about other sizes with Prober.probe."
        )
