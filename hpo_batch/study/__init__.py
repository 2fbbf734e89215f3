"""The Optuna side: checks, the sampler, the pruner and the guard."""
