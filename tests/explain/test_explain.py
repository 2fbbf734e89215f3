"""Each option gives what real training gives once its change is really made."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn

import hpo_batch as hb
from hpo_batch.predict.changes import code_for_all
from hpo_batch.predict.explain.hardware import fewest_ranks
from hpo_batch.predict.explain.options import Options
from hpo_batch.predict.explain.peak import Moment
from hpo_batch.records import Breakdown
from hpo_batch.step.blocks import repeated_blocks
from tests import oracle
from tests.models import ADAM, MIB, Block, LanguageModel, language_model, mlp, predict_tokens, workload

BUDGET, SIZE = "8MiB", 64


def small():
    return LanguageModel(vocabulary=64, width=64, depth=3)


def by_change(found):
    return {option.change: option for option in found.options}


def run(code, **names):
    exec(code, names)
    return names


@pytest.fixture(scope="module")
def model():
    return small()


@pytest.fixture(scope="module")
def found(model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HPO_BATCH_DEVICE", "cpu")
        patch.setenv("HPO_BATCH_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        patch.setenv("HPO_BATCH_STORE", str(store := tmp_path_factory.mktemp("store") / "store.db"))
        state = torch.get_rng_state()
        found = hb.explain(language_model(model), SIZE, budget=BUDGET)
        assert torch.equal(state, torch.get_rng_state()) and not store.exists()
        return found


def assert_is_true_of(work, option, budget_bytes):
    """A trace misses oneDNN's scratch memory for bfloat16, up to 16% of a step that is this small."""
    error = 0.2 if getattr(option, "change", None) == "bf16" else 0.01
    assert option.bytes == pytest.approx(oracle.training_peak(work, SIZE), rel=error)
    assert 0.93 < oracle.training_peak(work, option.max_batch) / budget_bytes < 1 + error
    assert option.fits == (option.bytes <= budget_bytes) == (option.max_batch >= SIZE)


def test_it_tries_every_change_and_applies_none(found, model):
    changes = ["accumulation", "bf16", "checkpointing", "fused_optimizer", "fsdp", "gpu"]
    assert list(by_change(found)) == changes and not found.left_out
    assert [option.change for option in found.options if option.changes_training] == ["bf16", "fsdp"]
    assert (found.device, found.budget_bytes, found.fits) == ("CPU", int(8 * MIB * 0.95), False)
    assert_is_true_of(language_model(small), found, found.budget_bytes)
    assert not any("forward" in vars(module) for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_bf16_and_a_fused_optimizer_give_what_they_promise(found):
    options = by_change(found)
    assert_is_true_of(language_model(small, autocast=torch.bfloat16), options["bf16"], found.budget_bytes)
    fused = language_model(small, optimizer=partial(ADAM, fused=True))
    assert_is_true_of(fused, options["fused_optimizer"], found.budget_bytes)
    assert options["fused_optimizer"].code == "Adam(..., fused=True)"


def test_the_code_for_checkpointing_runs_and_gives_what_it_promises(found):
    option = by_change(found)["checkpointing"]
    assert_is_true_of(
        language_model(lambda: run(option.code, model=small())["model"]), option, found.budget_bytes
    )
    assert option.max_batch > 1.3 * found.max_batch


def test_the_code_for_accumulation_runs_and_gives_what_it_promises(found, monkeypatch):
    monkeypatch.setenv("HPO_BATCH_BUDGET", BUDGET)
    option, work = by_change(found)["accumulation"], language_model(small)
    plan = run(option.code, hb=hb, trial=None, work=work, model=small(), batch=work.data(SIZE))["plan"]
    assert option.summary.endswith(f"{plan.accumulation_steps} x {plan.micro_batch_size}")
    assert option.fits and option.bytes == pytest.approx(
        oracle.training_peak(work, SIZE, plan=plan), rel=0.03
    )


def test_it_prints_within_the_terminal_and_as_html_and_draws_the_peak(found, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    text = str(found)
    assert max(len(line) for line in text.splitlines() if not line.startswith("    ")) <= 80
    assert all(line in text for option in found.options for line in option.code.splitlines())
    assert "blocks.[0-2].fc1" in text and "float32[64, 16, 256]" in text
    odd = replace(found, tensors=(replace(found.tensors[0], module="<b>\x1b[31m[red]"),))
    assert "<b>\\x1b[31m[red]" in str(odd) and "&lt;b&gt;\\x1b[31m[red]" in odd._repr_html_()
    assert "<img " in found._repr_html_()
    layers = found.plot(tmp_path / "step.png").axes[0].collections
    drawn_bytes = max(path.vertices[:, 1].max() for layer in layers for path in layer.get_paths()) * MIB
    assert drawn_bytes == pytest.approx(found.bytes) and (tmp_path / "step.png").stat().st_size


def own_step(model, tokens, optimizer, dtype=None):
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = predict_tokens(model, tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def own_loop(model, loader, optimizer):
    for tokens in loader:
        own_step(model, tokens, optimizer)


@pytest.mark.parametrize("kind", [{"step": own_step}, {"train": own_loop}], ids=["step", "train"])
def test_the_options_hold_for_a_step_or_a_loop_of_ones_own(kind, on_this_device):
    found = hb.explain(language_model(small, **kind), SIZE, budget=BUDGET)
    options = by_change(found)
    in_bf16 = language_model(small, step=partial(own_step, dtype=torch.bfloat16))
    assert_is_true_of(in_bf16, options["bf16"], found.budget_bytes)
    count, size = map(int, options["accumulation"].summary.split(", ")[1].split(" x "))
    indices = iter(range(100))

    def accumulating(model, tokens, optimizer):
        loss = predict_tokens(model, tokens)
        run(options["accumulation"].code, loss=loss, optimizer=optimizer, index=next(indices))

    changed = language_model(small, step=accumulating)
    assert count * size == SIZE
    assert options["accumulation"].bytes == pytest.approx(
        oracle.training_peak(changed, size, 2 * count), rel=0.03
    )
    largest = options["accumulation"].max_batch // count
    assert 0.9 * found.budget_bytes < oracle.training_peak(changed, largest, 2 * count) <= found.budget_bytes


def test_a_change_that_does_not_apply_is_left_out_with_its_reason(on_this_device):
    work = hb.Workload(
        mlp(),
        lambda size: torch.randn(5, size, 16),
        loss=lambda model, batch: model(batch).float().sum(),
        optimizer=torch.optim.RMSprop,
        autocast=torch.bfloat16,
    )
    found = hb.explain(work, 8)
    assert found.fits and not found.options
    assert "first axis has length 5" in found.left_out["accumulation"]
    assert "16 bits already" in found.left_out["bf16"]
    assert "no repeated blocks" in found.left_out["checkpointing"]
    assert "RMSprop has no fused form" in str(found).replace("\n  ", " ")


def test_what_is_done_already_is_left_out(found, on_this_device):
    def train(model, loader, optimizer):
        for index, tokens in enumerate(loader):
            with torch.autocast("cpu"):
                loss = predict_tokens(model, tokens)
            loss.backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()

    model = run(by_change(found)["checkpointing"].code, model=small())["model"]
    work = language_model(model, train=train, optimizer=ADAM(model.parameters(), fused=True))
    left_out = hb.explain(work, SIZE).left_out
    assert len(left_out) == 4 and all("already" in reason for reason in left_out.values())


def test_batch_norm_makes_accumulation_and_checkpointing_another_training(on_this_device):
    def model():
        blocks = [nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()) for _ in range(2)]
        return nn.Sequential(*blocks, nn.Linear(16, 4))

    options = by_change(hb.explain(workload(model), 8))
    for change in ("accumulation", "checkpointing"):
        assert options[change].changes_training and "BatchNorm" in options[change].note


def test_a_step_that_cannot_be_traced_gets_a_rough_answer_and_no_options():
    def loss(model, batch):
        return model(batch[0]).sum() * float(batch[0].numpy().max())

    found = hb.explain(workload(loss=loss), 64, budget="1MiB")
    assert found.max_batch and not (found.tensors or found.options) and len(found.left_out) == 6
    assert "Fake tensors cannot follow" in str(found) and "<img" not in found._repr_html_()
    with pytest.raises(hb.Error, match="nothing to draw"):
        found.plot()


def test_the_fewest_ranks_and_the_smallest_gpu_are_those_that_estimates_agree_on(monkeypatch):
    monkeypatch.setattr(Options, "on_this_device", lambda *_: {})
    work = language_model(partial(LanguageModel, vocabulary=64, width=6144, depth=4))
    options = by_change(hb.explain(work, 4, gpu="T4"))
    fsdp, gpu = options["fsdp"], options["gpu"]

    def fits(work, gpu):
        return hb.estimate(work, gpu=gpu, up_to=4).max_batch == 4

    sharded = [replace(work, parallel=hb.FSDP(n, wrap=Block)) for n in (fsdp.world_size - 1, fsdp.world_size)]
    assert fsdp.fits and [fits(each, "T4") for each in sharded] == [False, True]
    assert "for block in model.blocks:" in fsdp.code
    # Weights, gradients, two moments and the update's copy take 22.5 GiB, which no GPU of 24 GB allows.
    assert (gpu.gpu, gpu.fits, fits(work, "RTX 3090")) == ("RTX 5090", True, False)


def test_the_search_for_ranks_finds_the_fewest_and_skips_those_that_cannot_fit():
    step = [Moment("forward", Breakdown(weights=100, activations=10))]
    for least, fewest in product((2, 5, 50), range(2, 67)):
        tried, fewest = [], max(least, fewest)

        def fits(count, tried=tried, fewest=fewest):
            tried.append(count)
            return count >= fewest

        assert fewest_ranks(fits, step, 10 + 100 // least) == (fewest if fewest <= 64 else None)
        assert tried[0] == min(tried) == least and len(tried) == len(set(tried)) <= 11
    assert fewest_ranks(pytest.fail, step, 11) is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"batch_size": 0}, "batch_size must be a positive"),
        ({"batch_size": 6}, "multiple_of=4"),
        ({"batch_size": 8, "gpu": "T5"}, "not in the catalogue"),
        ({"batch_size": 8, "budget": "12"}, "has no unit"),
        ({"batch_size": 32}, "only 20 samples"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, cause):
    samples = torch.randn(20, 16), torch.randint(4, (20,))
    work = workload(data=lambda size: tuple(part[:size] for part in samples), multiple_of=4)
    with pytest.raises(hb.Error, match=cause):
        hb.explain(work, **arguments)


def nested():
    stage = lambda count: nn.Sequential(*(Block(2) for _ in range(count)))  # noqa: E731
    parts = {"one": stage(2), "two": stage(1), "a-b": Block(2), "mixed": nn.Sequential(nn.ReLU(), *stage(2))}
    return nn.ModuleDict(parts | {"head": mlp(2, 2, 2)})


@pytest.mark.parametrize(("make", "count"), [(nested, 6), (small, 3), (lambda: small().blocks, 3)])
def test_the_expression_for_the_blocks_lists_exactly_them(make, count):
    model = make()
    blocks = list(eval(code_for_all(model, repeated_blocks(model)), {"model": model}))
    assert blocks == [module for module in model.modules() if isinstance(module, Block)]
    assert len(blocks) == count
