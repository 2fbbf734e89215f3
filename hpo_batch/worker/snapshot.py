"""A trial as the worker sees it. A copy of a live one would write to the study, or draw other values."""

from typing import Any

from hpo_batch.errors import InvalidWorkload


def is_trial(value: object) -> bool:
    return any(
        kind.__name__ == "BaseTrial" and kind.__module__.startswith("optuna.") for kind in type(value).__mro__
    )


class TrialSnapshot:
    def __init__(self, number: int, params: dict[str, Any], user_attrs: dict[str, Any]) -> None:
        self.number, self.params, self.user_attrs = number, params, user_attrs

    def suggest_float(self, name: str, *_: object, **__: object) -> Any:
        if name not in self.params:
            raise InvalidWorkload(
                f"The workload suggests {name!r} for the first time while it is probed, where the trial is "
                "read-only. Suggest it before the check, outside the model, loss and optimizer functions."
            )
        return self.params[name]

    suggest_int = suggest_categorical = suggest_float
    suggest_uniform = suggest_loguniform = suggest_discrete_uniform = suggest_float

    def report(self, *_: object, **__: object) -> None:
        """A probe's steps are no part of the trial."""

    set_user_attr = set_constraint = report

    def should_prune(self) -> bool:
        return False
