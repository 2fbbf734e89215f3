"""The flags and the printing that the example studies share."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence

import optuna

import hpo_batch as hb


def parse(
    argv: Sequence[str] | None, name: str, description: str | None, trials: int, budgets: Mapping[str, str]
) -> argparse.Namespace:
    """The flags, and a `prober` made from them. `budgets` has a default for "cpu" and for "cuda"."""
    parser = argparse.ArgumentParser(prog=f"python -m studies.{name}", description=description)
    add = parser.add_argument
    add("--short", action="store_true", help="two trials, on little data")
    add("--trials", type=int, help=f"default: {trials}")
    add("--budget", help=f"default: {budgets['cpu']} on the CPU, {budgets['cuda']} on a GPU")
    add("--device", help="default: the current GPU, else the CPU")
    add("--store", help="URL or path; default: the store in your cache folder")
    add("--seed", type=int, default=0, help="of the sampler")
    add("--plot", metavar="FILE", help="draw the trials against the memory limit")
    args = parser.parse_args(argv)
    if args.trials is not None and args.trials < 1:
        parser.error("--trials must be at least 1")
    args.trials = args.trials or (2 if args.short else trials)
    device = hb.Prober(device=args.device).device
    budget = args.budget or budgets[device.type]
    args.prober = hb.Prober(store=args.store, device=device, budget=budget)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    print(f"{args.trials} trials on {device}, within {budget}", flush=True)
    return args


def show_trial(study: optuna.Study, trial: optuna.trial.FrozenTrial) -> None:
    params = "  ".join(f"{name} {value:<6.3g}" for name, value in trial.params.items())
    is_complete = trial.state == optuna.trial.TrialState.COMPLETE
    result = f"loss {trial.value:.3f}" if is_complete else trial.state.name.lower()
    outcome = trial.user_attrs.get("hpo_batch:outcome", "")
    print(f"trial {trial.number:>2}  {params}  {outcome:<8} {result}", flush=True)


def show_study(study: optuna.Study, plot: str | None) -> None:
    print()
    if study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE]):
        print(f"Best trial:  {study.best_trial.number}, loss {study.best_value:.3f}")
    summary = hb.summary(study)
    print(summary)
    if plot:
        summary.plot(plot)
        print(f"Plot:        {plot}")


def run(main: Callable[[], object]) -> None:
    try:
        main()
    except hb.Error as error:
        sys.exit(f"error: {error}")
