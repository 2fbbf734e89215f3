"""Find the fewest ranks and the smallest GPU that fit a batch. Each try is a trace, so most are ruled out."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

import torch

from hpo_batch.memory.gpus import AMPERE, GPUS, Gpu
from hpo_batch.predict.estimate import budget_on
from hpo_batch.predict.explain.peak import Moment, Peak
from hpo_batch.predict.explain.sizer import open_sizer
from hpo_batch.probe.worker import TraceMemo
from hpo_batch.step.workload import Workload
from hpo_batch.trace.result import Trace

MOST_RANKS = 64
# Workspaces aside, a step needs at least this share of what it needs on another GPU. Kernels pad differently.
_ALIKE = 0.97


def fewest_ranks(fits: Callable[[int], bool], step: Sequence[Moment], allowed_bytes: int) -> int | None:
    """From 2 to `MOST_RANKS`; None if none fits.

    Args:
        step: Without sharding. A rank needs at least its activations, and its share of all else.
    """

    def may_fit(count: int) -> bool:
        lives = (moment.live for moment in step)
        return all(
            live.activations + (live.weights + live.gradients + live.optimizer) / count <= allowed_bytes
            for live in lives
        )

    fits = cache(fits)
    least = bisect_left(range(MOST_RANKS + 1), True, lo=2, key=may_fit)
    if least > MOST_RANKS:
        return None
    too_few, enough = least - 1, least
    while not fits(enough):
        if enough == MOST_RANKS or (enough > least and not fits(MOST_RANKS)):
            return None
        too_few, enough = enough, min(2 * enough, MOST_RANKS)
    return bisect_left(range(enough), True, lo=too_few + 1, key=fits)


def smallest_gpu(
    work: Workload, batch_size: int, trace: Trace, capability: tuple[int, int] | None, memo: TraceMemo
) -> Gpu:
    """The catalogue's largest if none fits.

    Args:
        trace: Labelled, at `batch_size`, on a GPU of `capability` or, without one, on the CPU.
        memo: It is left with the traces on the GPU that is returned.
    """
    needs_bf16 = work.autocast is torch.bfloat16
    gpus = [gpu for gpu in GPUS if gpu.capability >= AMPERE or not needs_bf16]
    *smaller, largest = sorted(gpus, key=lambda gpu: gpu.capacity_bytes)
    # Before Ampere, attention may have no fused kernel. Then it needs more than on later GPUs, never less.
    on_any_bytes = on_old_bytes = trace.resident.weights + trace.resident.optimizer

    def learn(capability: tuple[int, int], seen: Trace) -> None:
        nonlocal on_any_bytes, on_old_bytes
        live_bytes = max(sum(live.values()) - live.other for _, live in Peak(seen).step())
        on_old_bytes = max(on_old_bytes, live_bytes)
        if capability >= AMPERE:
            on_any_bytes = live_bytes

    if capability:
        learn(capability, trace)
    for gpu in smaller:
        least_bytes = on_any_bytes if gpu.capability >= AMPERE else on_old_bytes
        if least_bytes * _ALIKE <= budget_on(gpu, None, work):
            with open_sizer(work, batch_size, gpu, None, memo) as sizer:
                seen = sizer.labelled_trace(batch_size)
                if sizer.fits(batch_size):
                    return gpu
            if not seen.error:
                learn(gpu.capability, seen)
            memo.clear()
    return largest
