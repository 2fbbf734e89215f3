"""Search for a small GPT-2 on Python's docstrings, with the transformers Trainer, under a tight budget.

`hyperparameter_search` checks each trial, and splits the batches that do not fit.
"""

import tempfile
from collections.abc import Sequence

import optuna
from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments

from hpo_batch.integrations.transformers import hyperparameter_search
from studies import command
from studies.docstrings import LONGEST, PADDING, VOCABULARY, collate, docstrings

BUDGETS = {"cpu": "24MiB", "cuda": "256MiB"}


def model_init(trial: optuna.Trial | None) -> GPT2LMHeadModel:
    """The Trainer also calls this once with no trial."""
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=LONGEST,
        n_embd=trial.suggest_int("width", 16, 64, step=16) if trial else 32,
        n_layer=trial.suggest_int("layers", 1, 2) if trial else 1,
        n_head=4,
        attn_pdrop=0.0,
        bos_token_id=PADDING,
        eos_token_id=PADDING,
    )
    return GPT2LMHeadModel(config)


def hp_space(trial: optuna.Trial) -> dict[str, float]:
    return {
        "per_device_train_batch_size": trial.suggest_categorical("batch_size", [4, 8, 16, 32, 64]),
        "learning_rate": trial.suggest_float("lr", 1e-3, 2e-2, log=True),
    }


def main(argv: Sequence[str] | None = None) -> optuna.Study:
    args = command.parse(argv, "with_transformers", __doc__, trials=12, budgets=BUDGETS)
    training, validation = docstrings(64 if args.short else 800)
    storage = optuna.storages.InMemoryStorage()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=args.prober.device.type == "cpu",
            num_train_epochs=1 if args.short else 2,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(None, arguments, collate, training, validation, model_init=model_init)
        trainer.remove_callback(PrinterCallback)

        # In place of trainer.hyperparameter_search(hp_space, ...):
        hyperparameter_search(
            trainer,
            hp_space,
            n_trials=args.trials,
            sampler=optuna.samplers.TPESampler(seed=args.seed),
            storage=storage,
            study_name="transformers",
            too_big="split",
            prober=args.prober,
            name="with_transformers",
        )
    study = optuna.load_study(study_name="transformers", storage=storage)
    for trial in study.trials:
        command.show_trial(study, trial)
    command.show_study(study, args.plot)
    return study


if __name__ == "__main__":
    command.run(main)
