import weakref

import optuna
import pytest
import torch
from transformers import Trainer, TrainerCallback

import hpo_batch as hb
from hpo_batch.errors import HpoBatchWarning
from hpo_batch.integrations.transformers import check, hyperparameter_search, workload
from tests.integrations.comparisons import (
    SCALARS,
    assert_same_bits,
    assert_same_course,
    assert_same_training,
    generator_states,
)
from tests.integrations.transformers_models import (
    LONGEST,
    OwnMean,
    Recorder,
    Stream,
    TwoViews,
    bert,
    collate_with_classes,
    gpt,
    summed_loss,
    texts,
    trainer,
)
from tests.oracle import peak_of
from tests.sandbox.escape import really_write

MIB = 2**20
pytestmark = pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning")


@pytest.mark.parametrize(
    "options",
    [
        {"arguments": {"optim": "sgd"}, "compute_loss_func": summed_loss},
        {"arguments": {"gradient_accumulation_steps": 2, "bf16": True}},
        {"arguments": {"gradient_checkpointing": True}, "kind": OwnMean},
        {"kind": TwoViews},
        {"arguments": {"max_steps": 3}, "train_dataset": Stream(texts(shortest=LONGEST - 1))},
    ],
    ids=[
        "sgd and a loss function",
        "accumulated in bf16",
        "checkpointed compute_loss",
        "training_step",
        "stream",
    ],
)
def test_the_measured_peak_is_that_of_real_training_and_is_remembered(prober, tmp_path, options):
    def make():
        return trainer(tmp_path, gpt(), **{"train_dataset": texts(shortest=LONGEST - 1)} | options)

    limit = check(None, make(), prober=prober()).limit

    real = peak_of(lambda: make().train())
    assert real - SCALARS <= limit.peak_bytes <= real * 1.01
    assert limit.attempts == (16,)
    assert check(None, make(), prober=prober()).limit.attempts == ()


def test_a_check_fires_no_callback_and_leaves_the_same_bits(prober, tmp_path):
    class Tripwire(TrainerCallback):
        def on_train_begin(self, *_, **__):
            really_write(tmp_path / "fired")

        on_step_begin = on_pre_optimizer_step = on_log = on_prediction_step = on_train_begin

    def train(*probers):
        arguments = {"gradient_checkpointing": True, "bf16": True, "neftune_noise_alpha": 1.0}
        ours = trainer(tmp_path, gpt(dropout=0.3), arguments=arguments, callbacks=[Tripwire()])

        def state():
            attributes = {name: value for name, value in vars(ours).items() if "hpo_batch" not in name}
            return generator_states(), attributes, dict(vars(ours.args)), dict(vars(ours.model))

        before = state()
        for each in probers:
            check(None, ours, too_big="split", prober=each)
            assert state() == before
            assert not (tmp_path / "fired").exists() and not ours.model.is_gradient_checkpointing
        ours.train()
        return ours

    checked = train(prober(isolation="inline"), prober())
    assert_same_bits(checked.model, train().model)
    assert check(None, checked, prober=prober()).batch_size == 16  # with a wrapped model and optimizer


@pytest.mark.parametrize(
    ("model", "budget", "arguments", "options"),
    [
        (gpt, 2 * MIB, {"gradient_accumulation_steps": 2}, {}),
        (gpt, 3 * MIB, {"dataloader_drop_last": True}, {"kind": OwnMean}),
        (bert, 2 * MIB, {}, {"data_collator": collate_with_classes}),
        (gpt, 2 * MIB, {}, {"kind": TwoViews}),
    ],
    ids=["tokens", "a loss with its own mean", "classes", "its own training_step"],
)
def test_split_training_makes_the_same_updates_within_the_budget(
    prober, tmp_path, model, budget, arguments, options
):
    arguments = {"per_device_train_batch_size": 19, "num_train_epochs": 2, "warmup_steps": 1} | arguments

    def train(is_split, *callbacks):
        steps = {} if callbacks else {"max_steps": 2}
        ours = trainer(tmp_path, model(), arguments=arguments | steps, callbacks=list(callbacks), **options)
        if is_split:
            plan = check(None, ours, too_big="split", prober=prober(budget, margin=0.05))
            assert (plan.batch_size, plan.accumulation_steps > 1) == (19, True)
        return ours.train

    split, whole = Recorder(), Recorder()
    train(True, split)()
    train(False, whole)()
    assert_same_training(split, whole)
    weights = sum(parameter.nbytes for parameter in model().parameters())
    assert peak_of(train(True)) + weights <= budget


def test_shrinking_lowers_both_batches_on_a_copy_of_the_arguments(prober, tmp_path):
    class Thorough(Trainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            repeated = {name: tensor.repeat(4, 1) for name, tensor in inputs.items()}
            return super().prediction_step(model, repeated, *args, **kwargs)

    ours = trainer(tmp_path, gpt(), Thorough, {"per_device_eval_batch_size": 16}, eval_dataset=texts(20))
    shared = ours.args
    plan = check(None, ours, too_big="shrink", prober=prober(2 * MIB, margin=0.05))

    assert ours.get_train_dataloader().total_batch_size == plan.batch_size < 16
    assert ours.args.per_device_eval_batch_size == plan.eval_batch_size < plan.batch_size
    assert peak_of(lambda: (ours.train(), ours.evaluate())) <= 2 * MIB
    assert (shared.per_device_train_batch_size, shared.per_device_eval_batch_size) == (16, 16)
    check(None, ours, too_big="shrink", prober=prober())
    assert ours.get_train_dataloader().total_batch_size == ours.args.per_device_eval_batch_size == 16


def test_a_training_step_that_passes_the_accelerator_by_is_measured_but_not_split(prober, tmp_path):
    class Direct(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model(**inputs).loss
            loss.backward()
            return loss.detach()

    ours, inline = trainer(tmp_path, gpt(8), Direct), prober(isolation="inline")
    assert check(None, ours, prober=inline).batch_size == 16
    with pytest.raises(hb.Error, match=r"Direct\.training_step .* self\.accelerator\.backward"):
        check(None, ours, too_big="split", prober=prober("2GiB", isolation="inline"))


@pytest.mark.parametrize(("asked", "budget"), [(16, 2 * MIB), (4, "1GiB")], ids=["shrunk", "fits"])
def test_the_plan_holds_when_a_checkpoint_brings_a_larger_size(prober, tmp_path, asked, budget):
    found = {"auto_find_batch_size": True, "max_steps": 1}
    trainer(tmp_path, gpt(), arguments=found | {"save_strategy": "steps", "save_steps": 1}).train()
    ours = trainer(tmp_path, gpt(), arguments=found | {"max_steps": 3, "per_device_train_batch_size": asked})
    plan, sizes = check(None, ours, too_big="shrink", prober=prober(budget, isolation="inline")), set()
    ours.model.lm_head.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
    ours.train(resume_from_checkpoint=True)
    assert sizes == {plan.batch_size} and plan.batch_size < 16


def test_a_shrink_keeps_the_course_of_a_scheduler_that_the_user_made(prober, tmp_path):
    def rates(budget):
        model, recorder = gpt(), Recorder()
        optimizer = torch.optim.AdamW(model.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs=2, steps_per_epoch=64 // 16)
        arguments = {"num_train_epochs": 2, "save_strategy": "epoch"}
        ours = trainer(
            tmp_path, model, arguments=arguments, optimizers=(optimizer, cycle), callbacks=[recorder]
        )
        check(None, ours, too_big="shrink", prober=prober(budget, isolation="inline"))
        ours.train()
        return [rate for rate, _ in recorder.updates]

    assert_same_course(rates(2 * MIB), rates("1GiB"))


def test_a_search_whose_trials_are_all_pruned_says_why(prober, tmp_path):
    ours = trainer(tmp_path, model_init=lambda: gpt(), eval_dataset=texts(8))
    with pytest.raises(hb.DoesNotFit, match=r"All 2 trials were pruned.* needs") as caught:
        hyperparameter_search(ours, lambda _: {}, n_trials=2, prober=prober("64KiB", isolation="inline"))
    assert isinstance(caught.value, ValueError)


def test_the_size_checked_is_the_one_that_trains_after_the_arguments_were_changed(prober, tmp_path):
    ours = trainer(tmp_path, gpt(8))
    ours.args.per_device_train_batch_size = 2
    with pytest.warns(HpoBatchWarning, match="trains at batch 16"):
        plan = check(None, ours, prober=prober())
    assert plan.limit.max_batch == ours.get_train_dataloader().total_batch_size == 16


def test_an_adapter_around_a_causal_model_weighs_chunks_by_the_labels_that_it_predicts(tmp_path):
    class Adapter(torch.nn.ModuleList):
        def get_base_model(self):  # as peft has it
            return self[0]

    weight = workload(
        trainer(
            tmp_path,
            Adapter([gpt(8)]),
            arguments={"remove_unused_columns": False},
            train_dataset=[{"input_ids": [1]}],
        )
    ).weight
    assert weight({"labels": torch.ones(2, 3)}) == 4


def test_the_workload_has_the_trials_model_and_an_overridden_loader(tmp_path):
    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(torch.utils.data.DataLoader(self.train_dataset, collate_fn=len))

    def model_init(trial):
        return gpt(trial.suggest_int("width", 8, 64) if trial else 8)

    ours = trainer(tmp_path, None, OwnLoader, model_init=model_init)
    before = generator_states()
    work = workload(ours, optuna.trial.FixedTrial({"width": 48}))
    assert (work.model.config.n_embd, ours.model.config.n_embd, work.data.collate_fn) == (48, 8, len)
    assert generator_states() == before


def test_a_search_splits_prunes_retries_a_late_oom_and_keeps_no_model(prober, tmp_path):
    models, alive, started = [], [], []
    cells = [(32, 16), (512, 16), (32, 3), (32, 3), (16, 4)]  # the fourth is the third's retry

    def model_init(trial):
        alive.append(sum(model() is not None for model in models[1:]))  # the first is the Trainer's own
        model = gpt(cells[trial.number][0] if trial else 8)
        models.append(weakref.ref(model.lm_head.weight))
        return model

    def space(trial):
        size = cells[trial.number][1]
        return {"per_device_train_batch_size": trial.suggest_int("batch_size", size, size)}

    class Trouble(TrainerCallback):
        def on_train_begin(self, args, *_, **__):
            started.append((args.per_device_train_batch_size, "training_step" in vars(ours)))

        def on_step_end(self, args, *_, **__):
            if started[-1] == (3, False):
                raise torch.OutOfMemoryError("CUDA out of memory.")

    data = {"train_dataset": texts(24), "eval_dataset": {"held_out": texts(8)}}
    ours = trainer(tmp_path, model_init=model_init, callbacks=[Trouble()], **data)
    storage = optuna.storages.InMemoryStorage()
    best = hyperparameter_search(
        ours,
        space,
        lambda metrics: metrics["eval_held_out_loss"],
        n_trials=5,
        too_big="split",
        prober=prober(2 * MIB),
        storage=storage,
        study_name="search",
    )

    trials = optuna.load_study(study_name="search", storage=storage).trials
    assert [trial.user_attrs["hpo_batch:outcome"] for trial in trials] == [
        "split",
        "too_big",
        "late_oom",
        "split",
        "fits",
    ]
    assert [trial.state.name for trial in trials] == ["COMPLETE", "PRUNED", "PRUNED", "COMPLETE", "COMPLETE"]
    assert best.objective == min(trials[0].value, trials[3].value, trials[4].value)
    assert started == [(16, True), (3, False), (3, True), (4, False)]
    assert alive == [0] * 6
    assert not {"train", "training_step", "_hp_search_setup"} & vars(ours).keys()


@pytest.mark.parametrize(
    ("changes", "call", "words"),
    [
        ({"deepspeed": "zero3.json"}, lambda ours: check(None, ours), "uses DeepSpeed"),
        ({"deepspeed": "zero3.json"}, hyperparameter_search, "DeepSpeed, which is not supported"),
        ({"_n_gpu": 2}, workload, "CUDA_VISIBLE_DEVICES"),
        ({"train_sampling_strategy": "batch_rebalance"}, workload, "its own batch sizes"),
        ({}, lambda ours: check(None, ours.model), "must be a transformers Trainer"),
        ({}, lambda ours: hyperparameter_search(ours, backend="ray"), "optuna"),
        ({}, lambda ours: hyperparameter_search(ours, n_jobs=2), "n_jobs=1"),
    ],
)
def test_what_cannot_be_probed_is_refused_with_the_reason(tmp_path, changes, call, words):
    ours = trainer(tmp_path, gpt(8), TwoViews)
    vars(ours.args).update(changes)
    with pytest.raises(hb.Error, match=words):
        call(ours)
