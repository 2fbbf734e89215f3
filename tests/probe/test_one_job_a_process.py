"""Real steps get a process of their own, so nothing that a trace has left can hide their memory."""

import functools

import pytest
import torch

import hpo_batch as hb
from tests import null_gpu
from tests.models import MIB, classify, workload
from tests.workloads import steps


@functools.cache
def cached_table():
    return torch.ones(MIB)


@functools.cache
def tuned_once():
    return len(torch.ones(MIB))


def in_a_library():
    """No probe sends or clears what a library keeps."""
    if not hasattr(functools, "table"):
        functools.table = torch.ones(MIB)
    return functools.table


def asked(probe):
    """The limit, the real attempts, and the CUDA contexts that they made."""
    before, limit = null_gpu.contexts_made(), probe()
    return limit.max_batch, len(limit.attempts), null_gpu.contexts_made() - before


@pytest.mark.parametrize("first_use", [cached_table, tuned_once, in_a_library])
def test_what_a_step_makes_only_once_is_measured(first_use):
    def loss(model, batch):
        first_use()
        return classify(model, batch)

    assert hb.Prober(budget="16MiB").probe(workload(loss=loss), up_to=4).peak_bytes > 4 * MIB


@pytest.mark.null_gpu(mib=2048, shared=True)
@pytest.mark.parametrize(
    ("name", "attempts_again"),
    [("with_validation", 0), ("packed_sequences", 0), ("ctc_loss", 0), ("few_samples_that_branch", 1)],
)
def test_each_attempt_makes_one_context_beside_the_tracers(name, attempts_again):
    probe = functools.partial(hb.Prober(budget="64MiB").probe, getattr(steps, name)())
    limit, attempts, contexts = asked(probe)
    assert limit > 0 and contexts <= 2 * attempts
    assert asked(probe) == (limit, attempts_again, 1 + attempts_again)


@pytest.mark.null_gpu(mib=2048, shared=True)
def test_what_a_trace_leaves_on_the_gpu_is_not_taken_for_a_neighbours():
    def model():
        if not hasattr(functools, "teacher"):
            functools.teacher = torch.ones(32 * MIB, dtype=torch.uint8, device="cuda")
        return torch.nn.Linear(16, 4)

    before, limit = null_gpu.contexts_made(), hb.Prober(budget="512MiB").probe(workload(model), up_to=4)
    assert limit.peak_bytes > 32 * MIB
    assert null_gpu.contexts_made() == before + 2
