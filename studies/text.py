"""Search for a transformer that predicts the next byte of Python's docstrings, under a tight memory budget.

The texts differ in length, so the probe sizes the longest. A batch that does not fit is split into chunks,
each weighted by its tokens, and makes the same update as the whole batch would.
"""

import functools
from collections.abc import Sequence

import optuna
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hpo_batch as hb
from studies import command
from studies.docstrings import IGNORED, LONGEST, VOCABULARY, Row, collate, docstrings

BUDGETS = {"cpu": "16MiB", "cuda": "192MiB"}


class ByteModel(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(LONGEST, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        future = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.tokens(tokens) + self.positions.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, future, is_causal=True)
        return self.head(hidden)


def loss(model: nn.Module, batch: Row) -> torch.Tensor:
    """The mean over the tokens that are no padding."""
    logits = model(batch["input_ids"][:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())


def token_count(batch: Row) -> int:
    return int(batch["labels"][:, 1:].ne(IGNORED).sum())


def objective(trial: optuna.Trial, prober: hb.Prober, texts: int, epochs: int) -> float:
    """The validation loss for each byte."""
    training, validation = docstrings(texts)
    torch.manual_seed(trial.number)
    model = ByteModel(trial.suggest_int("width", 16, 64, step=16), trial.suggest_int("layers", 1, 2))
    batch_size = trial.suggest_categorical("batch_size", [4, 8, 16, 32, 64])
    make_optimizer = functools.partial(torch.optim.AdamW, lr=trial.suggest_float("lr", 1e-3, 2e-2, log=True))
    loader = DataLoader(training, batch_size, shuffle=True, collate_fn=collate)

    work = hb.Workload(model, loader, loss=loss, optimizer=make_optimizer, weight=token_count, name="text")
    plan = hb.check(trial, work, batch_size, too_big="split", prober=prober)

    optimizer = make_optimizer(model.to(prober.device).parameters())
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            plan.backward(model, batch)  # in place of loss(model, batch).backward()
            optimizer.step()

    model.eval()
    total = count = 0.0
    with torch.no_grad():
        for batch in DataLoader(validation, plan.micro_batch_size, collate_fn=collate):
            on_device = {name: tensor.to(prober.device) for name, tensor in batch.items()}
            total += loss(model, on_device).item() * token_count(batch)
            count += token_count(batch)
    return total / count


def main(argv: Sequence[str] | None = None) -> optuna.Study:
    args = command.parse(argv, "text", __doc__, trials=16, budgets=BUDGETS)
    texts, epochs = (64, 1) if args.short else (800, 2)
    study = optuna.create_study(study_name="text", sampler=optuna.samplers.TPESampler(seed=args.seed))
    guarded = hb.guard(functools.partial(objective, prober=args.prober, texts=texts, epochs=epochs))
    study.optimize(guarded, n_trials=args.trials, callbacks=[command.show_trial])
    command.show_study(study, args.plot)
    return study


if __name__ == "__main__":
    command.run(main)
