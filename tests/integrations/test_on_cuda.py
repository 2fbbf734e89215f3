"""Both trainers on the null GPU, where training and validation share torch's caching allocator."""

import itertools

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import TrainerCallback

import hpo_batch as hb
from hpo_batch.integrations import lightning, transformers
from tests.integrations import lightning_models, transformers_models

MIB = 2**20
pytestmark = [
    pytest.mark.null_gpu(gpu="A100", mib=8192, shared=True),
    pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)"),
]


class Rows(TensorDataset):
    """Many long samples in the host memory of one."""

    def __init__(self, count):
        super().__init__(torch.zeros(1024, 4).expand(count, -1, -1))


class Wide(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Linear(4, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 4)]
        self.net = nn.Sequential(*layers)

    def training_step(self, batch):
        return self.net(batch[0]).square().mean()

    def validation_step(self, batch):
        self.log("mean", self.net(batch[0]).mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize(
    ("asked", "options"),
    [
        (1024, {"precision": "bf16-mixed"}),
        (512, {"num_sanity_val_steps": 0, "val_check_interval": 2}),
    ],
    ids=["validation first", "validation within the epoch"],
)
def test_a_shrunk_fit_fills_the_gpu_and_takes_turns_with_validation(asked, options):
    model, data = Wide(), DataLoader(Rows(2 * asked), asked)
    ours = lightning_models.trainer(accelerator="gpu", max_epochs=3, **options)
    plan = lightning.check(None, ours, model, data, data, too_big="shrink")
    torch.cuda.reset_peak_memory_stats()
    ours.fit(model, data, data)

    assert plan.batch_size < asked and ours.current_epoch == 3
    assert torch.cuda.max_memory_allocated() > 0.8 * plan.limit.budget_bytes


def test_the_trainer_empties_the_cache_at_each_switch(tmp_path, monkeypatch):
    events = []

    class Phases(TrainerCallback):
        def on_step_begin(self, *_, **__):
            events.append("train")

        def on_prediction_step(self, *_, **__):
            events.append("validate")

    arguments = {
        "use_cpu": False,
        "max_steps": 3,
        "eval_on_start": True,
        "eval_strategy": "steps",
        "eval_steps": 2,
    }
    validation = transformers_models.texts(16)
    ours = transformers_models.trainer(
        tmp_path,
        transformers_models.gpt(8),
        arguments=arguments,
        eval_dataset=validation,
        callbacks=[Phases()],
    )
    transformers.check(None, ours)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("empty"))
    ours.train()
    ours.evaluate()

    turns = [event for event, _ in itertools.groupby(events)]
    assert turns[1:10:2] == ["validate", "train", "validate", "train", "validate"]
    assert set(turns[::2]) == {"empty"} and turns[-2:] == ["validate", "empty"]


def test_setup_runs_on_the_gpu_and_its_copy_is_gone_before_the_fit():
    class WithTable(Wide):
        def setup(self, stage):
            self.tables = [torch.rand(2**25, device=self.device)]

        def training_step(self, batch):
            return self.net(batch[0] + self.tables[0][:4]).square().mean()

    model, data = WithTable(), DataLoader(Rows(128), 64)
    ours = lightning_models.trainer(accelerator="gpu")
    before = torch.cuda.get_rng_state().tolist(), torch.cuda.memory_allocated()
    plan = lightning.check(None, ours, model, data, too_big="shrink", prober=hb.Prober(budget=640 * MIB))
    assert torch.cuda.get_rng_state().tolist() == before[0] and torch.cuda.memory_allocated() <= before[1]

    torch.cuda.reset_peak_memory_stats()
    ours.fit(model, data)
    assert 0.8 * plan.limit.budget_bytes < torch.cuda.max_memory_allocated() <= plan.limit.budget_bytes


def test_logits_that_pile_up_for_metrics_do_not_run_out_of_memory(tmp_path):
    model = transformers_models.gpt(8, vocabulary=2**13)  # a text's logits take 1 MiB
    ours = transformers_models.trainer(
        tmp_path,
        model,
        arguments={"use_cpu": False, "max_steps": 2, "per_device_eval_batch_size": 32},
        eval_dataset=transformers_models.texts(192, shortest=transformers_models.LONGEST),
        compute_metrics=lambda _: {},
    )
    plan = transformers.check(None, ours, too_big="shrink", prober=hb.Prober(budget=800 * MIB))
    torch.cuda.set_per_process_memory_fraction(plan.limit.budget_bytes / torch.cuda.mem_get_info()[1])
    try:
        ours.train()
        ours.evaluate()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert ours.args.eval_accumulation_steps is None
