"""A split's gradients beside the whole batch's, and its real peak beside the budget."""

import copy
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

import hpo_batch as hb
from tests.oracle import training_peak

BUDGET_BYTES = 2 * 2**20


def uneven_tokens():
    """A mean over tokens, of which each sample has another number."""

    def batch(size):
        tokens = torch.randint(50, (size, 12))
        return tokens, tokens.masked_fill(torch.arange(12) > torch.randint(12, (size, 1)), -100)

    return hb.Workload(
        nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 50)),
        batch,
        loss=lambda model, batch: F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()),
        optimizer=torch.optim.Adam,
        weight=lambda batch: (batch[1] != -100).sum(),
    )


def gradient_error(work, plan, batch):
    """The distance between the two gradients, over the length of the whole batch's."""
    whole, chunked = copy.deepcopy(work.model), copy.deepcopy(work.model)
    work.loss(whole, batch).backward()
    plan.backward(chunked, batch)
    expected, got = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (whole, chunked))
    return float((got - expected).norm() / expected.norm())


def main():
    torch.manual_seed(0)
    work = uneven_tokens()
    with tempfile.TemporaryDirectory() as folder:
        prober = hb.Prober(store=f"{folder}/store.db", device="cpu", budget=BUDGET_BYTES)
        for size in (128, 251, 1000):
            plan = hb.check(None, work, batch_size=size, too_big="split", prober=prober)
            share = training_peak(work, size, plan=plan) / BUDGET_BYTES
            print(
                f"batch {size} in {plan.accumulation_steps} chunks of {plan.micro_batch_size}: "
                f"gradient error {gradient_error(work, plan, work.data(size)):.1e} (target 1e-5), "
                f"{share:.0%} of the budget"
            )


if __name__ == "__main__":
    main()
