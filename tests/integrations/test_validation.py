"""Validation is measured on its own data, with all that its epoch collects."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
)

from hpo_batch.errors import HpoBatchWarning, UsageError
from hpo_batch.integrations import lightning, transformers
from tests.integrations import lightning_models, transformers_models
from tests.integrations.lightning_models import Tagger, Validated, loader
from tests.integrations.transformers_models import LONGEST, gpt, texts
from tests.oracle import peak_of

MIB = 2**20
pytestmark = [
    pytest.mark.filterwarnings("error::hpo_batch.errors.HpoBatchWarning"),
    pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|val_dataloader)"),
]


def sequences(count, length):
    return TensorDataset(torch.zeros(count, length, 4))


def evaluation_peak(trainer):
    """Beside the weights and the optimizer's state."""
    weights = sum(weight.nbytes for weight in trainer.model.parameters())
    return peak_of(lambda: (trainer.train(), trainer.evaluate())) + weights


def test_each_of_lightnings_loaders_is_measured_on_its_own_batches(inline):
    class Module(Tagger):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            seen[dataloader_idx] += len(batch[0])
            self.net(batch[0].repeat(1, 1 + dataloader_idx, 1))

    class Buckets(list):
        sampler = None  # which Lightning 2.5 reads

    seen, buckets = [0, 0], Buckets([list(range(40)), list(range(40, 50))])
    data = loader(2, count=6), [loader(8, count=16), DataLoader(sequences(50, 64), batch_sampler=buckets)]
    ours = lightning_models.trainer(num_sanity_val_steps=0)
    plan = lightning.check(None, ours, Module(), *data, too_big="shrink", prober=inline(4 * MIB))
    seen[:] = 0, 0

    assert 0.8 * 4 * MIB <= peak_of(lambda: ours.fit(Module(), *data)) <= 4 * MIB
    assert plan.eval_batch_size < 40 and seen == [16, 50]
    with pytest.warns(HpoBatchWarning, match="first of the 2 validation sets"):
        lightning.workload(ours, Module(), *data)


def test_validation_that_cannot_be_measured_is_warned_of_unless_it_never_runs():
    unbatched = DataLoader(sequences(4, 8), batch_size=None)
    with pytest.warns(HpoBatchWarning, match="Validation is not measured"):
        lightning.workload(lightning_models.trainer(), Validated(8), loader(), unbatched)
    never = lightning_models.trainer(limit_val_batches=0)
    assert lightning.workload(never, Validated(8), loader(), unbatched).evaluate is None


def test_a_list_that_validation_step_fills_is_counted_to_the_epochs_end(inline):
    class Collecting(Tagger):
        def on_validation_epoch_start(self):
            self.features = []

        def validation_step(self, batch):
            self.features.append(self.net[0](batch[0]))
            self.net(batch[0].repeat(1, 8, 1))

        def on_validation_epoch_end(self):
            self.features.clear()

    ours, data = lightning_models.trainer(), (loader(2, count=6), loader(32, count=256))
    lightning.check(None, ours, Collecting(), *data, too_big="shrink", prober=inline(4 * MIB))
    assert 0.8 * 4 * MIB <= peak_of(lambda: ours.fit(Collecting(), *data)) <= 4 * MIB
    with (
        pytest.warns(HpoBatchWarning, match="Not even one"),
        pytest.warns(match="2.0 MiB for its 256 samples"),
    ):
        lightning.check(None, ours, Collecting(), *data, prober=inline(2 * MIB))


def test_the_copy_that_joins_such_a_list_at_the_epochs_end_is_counted_too(inline):
    class Joining(Tagger):
        def on_validation_epoch_start(self):
            self.features = []

        def validation_step(self, batch):
            self.features.append(self.net[0](batch[0]))

        def on_validation_epoch_end(self):
            torch.cat(self.features)
            self.features.clear()

    ours, data = lightning_models.trainer(), (loader(2, count=6), loader(8, count=256))
    real = peak_of(lambda: lightning_models.trainer().fit(Joining(), *data))
    assert lightning.check(None, ours, Joining(), *data, prober=inline(int(real * 1.1))).eval_batch_size == 8
    with pytest.warns(HpoBatchWarning, match="Not even one"), pytest.warns(match="for its 256 samples"):
        lightning.check(None, ours, Joining(), *data, prober=inline(int(real * 0.95)))


def trainer(folder, eval_size=8, arguments=(), **options):
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": eval_size, "max_steps": 2}
    return transformers_models.trainer(folder, gpt(), arguments=sizes | dict(arguments), **options)


def test_the_longest_text_of_the_trainers_several_sets_decides(inline, tmp_path):
    short = [{"input_ids": [1] * 4}] * 64
    ours = trainer(tmp_path, 64, train_dataset=short, eval_dataset={"short": short, "long": texts()})
    plan = transformers.check(None, ours, too_big="shrink", prober=inline(2 * MIB))
    assert 0.8 * 2 * MIB <= evaluation_peak(ours) <= 2 * MIB
    assert ours.args.per_device_eval_batch_size == plan.eval_batch_size < 64


@pytest.mark.parametrize(
    ("budget", "arguments", "options", "steps"),
    [
        (2 * MIB, {}, {}, 1),
        (5 * MIB, {}, {}, None),
        (2 * MIB, {"eval_accumulation_steps": 2}, {}, 2),
        (2 * MIB, {}, {"preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}, None),
    ],
    ids=["moved to the host", "they fit", "in groups", "reduced"],
)
def test_logits_for_metrics_stay_within_the_budget(inline, tmp_path, budget, arguments, options, steps):
    rows = lambda predicted: {"rows": len(predicted.predictions)}  # noqa: E731
    data = texts(shortest=LONGEST)
    ours = trainer(tmp_path, 8, arguments, eval_dataset=data, compute_metrics=rows, **options)
    transformers.check(None, ours, too_big="shrink", prober=inline(budget))
    assert evaluation_peak(ours) <= budget
    assert (ours.args.eval_accumulation_steps, ours.evaluate()["eval_rows"]) == (steps, 64)


def test_logits_that_cannot_fit_are_warned_of_with_their_bytes_and_the_fix(inline, tmp_path):
    ours = trainer(tmp_path, eval_dataset=texts(shortest=LONGEST), compute_metrics=lambda _: {})
    with pytest.warns(match="eval_accumulation_steps=1"), pytest.warns(match="2.0 MiB for its 64 samples"):
        transformers.check(None, ours, prober=inline(3 * MIB))
    assert ours.args.eval_accumulation_steps is None and evaluation_peak(ours) > 3 * MIB


def test_generation_is_measured_at_its_full_length(inline, tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 128, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))
    rows = [{"input_ids": [2, 3], "labels": [2, 3]}] * 64
    arguments = Seq2SeqTrainingArguments(
        str(tmp_path),
        **transformers_models.QUIET,
        use_cpu=True,
        max_steps=1,
        per_device_eval_batch_size=64,
        predict_with_generate=True,
        generation_max_length=10,
        generation_num_beams=2,
    )
    ours = Seq2SeqTrainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, compute_metrics=lambda _: {}
    )
    plan = transformers.check(None, ours, too_big="shrink", prober=inline(4 * MIB))
    model.generation_config.min_length = 10
    assert plan.eval_batch_size < 64 and 0.8 * 4 * MIB <= evaluation_peak(ours) <= 4 * MIB


def test_a_loader_that_has_a_size_of_its_own_is_checked_at_that_size(inline, tmp_path):
    class Fixed(Trainer):
        def get_train_dataloader(self):
            collate = self._get_collator_with_removed_columns(self.data_collator)
            return self.accelerator.prepare(DataLoader(self.train_dataset, 32, collate_fn=collate))

    ours = trainer(tmp_path, kind=Fixed)
    assert transformers.check(None, ours, prober=inline("1GiB")).batch_size == 32
    with pytest.raises(UsageError, match=r"Fixed\.get_train_dataloader does not follow"):
        transformers.check(None, ours, too_big="shrink", prober=inline(2 * MIB))
