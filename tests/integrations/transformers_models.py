import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

VOCABULARY, LONGEST = 256, 32
QUIET = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}


def texts(count=64, shortest=4):
    """Of uneven length, with a column that no model takes."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(shortest, LONGEST + 1, (count - 1,), generator=generator).tolist()
    tokens = [torch.randint(1, VOCABULARY, (n,), generator=generator).tolist() for n in [*lengths, LONGEST]]
    return [{"input_ids": ids, "source": "made up"} for ids in tokens]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def collate(rows):
    assert set(rows[0]) == {"input_ids"}, "unused columns are removed first"
    ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def collate_with_classes(rows):
    batch = collate(rows)
    return batch | {"labels": batch["input_ids"][:, 0] % 2}


def gpt(width=32, dropout=0.0, vocabulary=VOCABULARY):
    torch.manual_seed(0)
    sizes = {"vocab_size": vocabulary, "n_positions": LONGEST, "n_embd": width, "n_layer": 1, "n_head": 2}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 256}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = BertConfig(vocab_size=VOCABULARY, max_position_embeddings=LONGEST, **sizes, **rates)
    return BertForSequenceClassification(config)


def trainer(folder, model=None, kind=Trainer, arguments=(), **options):
    short = {"use_cpu": True, "per_device_train_batch_size": 16, "num_train_epochs": 1, "learning_rate": 1e-3}
    args = TrainingArguments(str(folder), **QUIET | short | dict(arguments))
    return kind(model, args, **{"data_collator": collate, "train_dataset": texts()} | options)


def summed_loss(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return F.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


class OwnMean(Trainer):
    """Its loss ignores the count of labels, as many overrides do."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, self.last_rate = inputs.pop("labels"), self.lr_scheduler.get_last_lr()
        logits = model(**inputs).logits.double()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).float()


class TwoViews(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        first = model(**inputs).logits
        return super().training_step(model, inputs, num_items_in_batch) + 0 * first.sum().detach()


class Recorder(TrainerCallback):
    def __init__(self):
        self.updates, self.losses = [], []

    def on_pre_optimizer_step(self, args, state, control, model, optimizer, **_):
        gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        self.updates.append((optimizer.param_groups[0]["lr"], gradient))

    def on_log(self, args, state, control, logs, **_):
        self.losses += [logs[key] for key in ("loss", "train_loss") if key in logs]
