"""The third real update is left out only where the trace shows that it repeats the second."""

import itertools

import pytest
import torch

import hpo_batch as hb
from tests.models import classify, workload
from tests.sandbox.escape import really_write

KEPT = []


def plain(model, batch, step):
    return classify(model, batch)


def heavier_third_in_a_large_batch(model, batch, step):
    scale = torch.ones(1000).mean() if step == 3 and len(batch[0]) > 4 else 1
    return classify(model, batch) * scale


def another_third_with_the_same_bytes(model, batch, step):
    loss = classify(model, batch)
    return loss.sqrt() if step == 3 else loss.exp()


def keeping_a_tensor(model, batch, step):
    KEPT.append(torch.ones(8))
    return classify(model, batch)


def following_its_data(model, batch, step):
    loss = classify(model, batch)
    return loss / 2 if loss > 100 else loss


@pytest.mark.parametrize(
    ("loss_at", "real_steps"),
    [
        (plain, 2),
        (heavier_third_in_a_large_batch, 3),
        (another_third_with_the_same_bytes, 3),
        (keeping_a_tensor, 3 + 64),  # to see whether the pile goes on growing
        (following_its_data, 3),
    ],
)
def test_the_count_of_real_steps(loss_at, real_steps, tmp_path):
    steps = itertools.count(1)

    def loss(model, batch):
        step = next(steps)
        if type(batch[0]) is torch.Tensor:
            really_write(tmp_path / "steps", str(step))
        return loss_at(model, batch, step)

    assert hb.Prober(budget="16MiB").probe(workload(loss=loss), up_to=8).attempts == (8,)
    assert int((tmp_path / "steps").read_text()) == real_steps
