"""A number that is only logged leaves a trace exact. One that may steer the step never does."""

import io
import json
import logging
import math
import statistics

import numpy as np
import pytest
import torch
from tqdm import tqdm

import hpo_batch as hb
from tests.models import ADAM, classify, labelled, mlp, workload
from tests.trace.traces import trace_of

history = []
total = 0.0


def using(use):
    """A workload whose step calls `use(loss, correct, kept)`, where `kept` lasts from step to step."""
    kept = {"total": 0, "losses": []}

    def step(model, batch, optimizer):
        loss = classify(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        use(loss.detach(), (model(batch[0]).argmax(1) == batch[1]).sum(), kept)

    return workload(step=step)


def log_record(*values):
    return logging.makeLogRecord({"msg": "loss %.3f, %d right", "args": values}).getMessage()


def in_a_progress_bar(loss, correct, kept):
    with tqdm(file=io.StringIO()) as bar:
        bar.set_postfix(loss=loss.item(), correct=correct.item(), text=f"{loss.item():.2f}")


def averaged(loss, correct, kept):
    kept["losses"].append(loss.item())
    print(np.mean(kept["losses"]), sum(kept["losses"]) / len(kept["losses"]))


LOGGED = {
    "item": lambda loss, correct, kept: loss.item(),
    "float": lambda loss, correct, kept: kept.update(total=kept["total"] + float(loss)),
    "float of item": lambda loss, correct, kept: float(loss.item()),
    "total": lambda loss, correct, kept: kept.update(total=0.9 * kept["total"] + loss.item() * 32),
    "accuracy": lambda loss, correct, kept: print(f"{100.0 * correct.item() / 32:.1f}%, {correct.item():d}"),
    "f-string of a tensor": lambda loss, correct, kept: print(f"{loss:.4f} {loss}"),
    "rounded": lambda loss, correct, kept: print(round(loss.item(), 3), abs(-loss.item())),
    "perplexity": lambda loss, correct, kept: print(math.exp(loss.item())),
    "logging": lambda loss, correct, kept: log_record(loss.item(), correct.item()) + log_record(loss, 1),
    "progress bar": in_a_progress_bar,
    "averaged": averaged,
    "isinstance": lambda loss, correct, kept: [1][not isinstance(float(loss), float)],
}


def against_the_first(loss, correct, kept):
    return kept.setdefault("first", float(loss)) > 3


def against_the_last(loss, correct, kept):
    is_better = "last" in kept and kept["last"] > 0.5
    kept["last"] = loss.item()
    return is_better


def against_a_window(loss, correct, kept):
    kept["losses"].append(loss.item())
    return len(kept["losses"]) > 10 and kept["losses"][-1] > kept["losses"][-10]


STEERING = {
    "threshold": lambda loss, correct, kept: loss.item() > 5,
    "threshold on the left": lambda loss, correct, kept: 0.3 < 2 * loss.item() + 1 < 0.5,
    "NumPy's threshold": lambda loss, correct, kept: bool(np.float64(5) < loss.item()),
    "float": lambda loss, correct, kept: float(loss) > 5,
    "truth": lambda loss, correct, kept: bool(correct.item()),
    "identity": lambda loss, correct, kept: (correct > 0).item() is True,
    "range of int": lambda loss, correct, kept: range(int(loss.item())),
    "range": lambda loss, correct, kept: range(correct.item()),
    "remainder": lambda loss, correct, kept: range(7 % correct.item()),
    "slice": lambda loss, correct, kept: torch.ones(4)[: correct.item()],
    "shape": lambda loss, correct, kept: torch.ones(correct.item(), 3),
    "repeat": lambda loss, correct, kept: [loss] * correct.item(),
    "key": lambda loss, correct, kept: {1: "one"}.get(correct.item()),
    "list of values": lambda loss, correct, kept: torch.ones(4).split(
        (correct + torch.ones(4).long()).tolist()
    ),
    "min": lambda loss, correct, kept: min(loss.item(), 2.0),
    "isfinite": lambda loss, correct, kept: math.isfinite(loss.item()),
    "isfinite of float": lambda loss, correct, kept: math.isfinite(float(loss)),
    "isnan": lambda loss, correct, kept: np.isnan(loss.item()),
    "ceil": lambda loss, correct, kept: math.ceil(loss.item()),
    "method": lambda loss, correct, kept: loss.item().is_integer(),
    "perplexity": lambda loss, correct, kept: math.exp(loss.item()) > 20,
    "median": lambda loss, correct, kept: statistics.median([loss.item(), 2, 3]),
    "array": lambda loss, correct, kept: np.array([loss.item()], dtype=float) > 2,
    "text": lambda loss, correct, kept: str(loss.item()) == "nan",
    "part of a text": lambda loss, correct, kept: "nan" in f"{loss:.2f}",
    "text as a key": lambda loss, correct, kept: {"1": 1}.get(str(correct.item())),
    "name": lambda loss, correct, kept: {"head1": 1}[f"head{correct.item()}"],
    "name from percent": lambda loss, correct, kept: {"head1": 1}["head%d" % correct.item()],  # noqa: UP031
    "parsed": lambda loss, correct, kept: float(f"{loss.item():.2f}") > 2,
    "parsed from percent": lambda loss, correct, kept: float("%.2f" % loss.item()) > 2,  # noqa: UP031
    "constant": lambda loss, correct, kept: bool(torch.tensor(loss.item()) > 2),
    "first": against_the_first,
    "last": against_the_last,
    "window": against_a_window,
}


@pytest.mark.parametrize("name", LOGGED)
def test_a_number_that_is_only_logged_leaves_the_trace_exact(name):
    found = trace_of(using(LOGGED[name]))
    assert (found.error, found.guessed) == ("", False)


@pytest.mark.parametrize("name", STEERING)
def test_a_number_that_may_steer_the_step_is_a_guess(name):
    found = trace_of(using(STEERING[name]))
    assert (found.error, found.guessed) == ("", True)


def test_a_step_that_needs_a_true_number_is_still_traced_to_its_end():
    assert not trace_of(using(lambda loss, correct, kept: json.dumps({"loss": loss.item()}))).error
    assert trace_of(using(lambda loss, correct, kept: torch.ones(2, dtype=float))).exact


def remember(loss, correct, kept):
    global total
    total += float(loss)
    history.append(loss.item())


def test_an_inline_trace_leaves_plain_numbers_in_the_users_globals():
    assert trace_of(using(remember)).exact
    assert {type(value) for value in (total, *history)} == {float}
    assert "float" not in globals()


def epoch(model, loader, optimizer):
    loss_sum, correct = 0.0, 0
    for step, (inputs, labels) in enumerate(bar := tqdm(loader, file=io.StringIO())):
        outputs = model(inputs)
        loss = torch.nn.functional.cross_entropy(outputs, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss_sum += float(loss.detach()) * len(inputs)
        correct += (outputs.argmax(1) == labels).sum().item()
        bar.set_postfix(loss=loss_sum / (step + 1))
    return loss_sum / len(loader.dataset), correct / len(loader.dataset)


def test_a_loop_that_logs_its_loss_hits():
    prober, work = hb.Prober(budget="4MiB"), hb.Workload(mlp, labelled, train=epoch, optimizer=ADAM)
    assert prober.probe(work, up_to=8).attempts
    assert not prober.probe(work, up_to=8).attempts
