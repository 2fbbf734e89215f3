"""Attributes that we set on a user's trainer, and take back before it is checked again."""

import copy
import weakref
from typing import Any

_ABSENT = object()


class Amendments:
    """It holds the owners weakly: a cycle would keep a dropped trainer's model until the next collection."""

    def __init__(self) -> None:
        self._log: list[tuple[weakref.ref[Any], str, object, object]] = []

    @classmethod
    def afresh(cls, trainer: Any, purpose: str = "plan") -> "Amendments":
        """The trainer's record for a purpose, with all that was in it taken back."""
        amendments: Amendments = vars(trainer).setdefault(f"_hpo_batch_{purpose}", cls())
        amendments.undo()
        return amendments

    def set(self, owner: object, name: str, value: object) -> None:
        self._log.append((weakref.ref(owner), name, vars(owner).get(name, _ABSENT), value))
        vars(owner)[name] = value

    def undo(self) -> None:
        while self._log:
            reference, *change = self._log.pop()
            if (owner := reference()) is not None:
                _take_back(owner, *change)

    def undo_on(self, twin: object, original: object) -> None:
        for reference, *change in reversed(self._log):
            if reference() is original:
                _take_back(twin, *change)


def unamended_copy(trainer: Any) -> Any:
    twin = copy.copy(trainer)
    for name, value in vars(trainer).items():
        if isinstance(value, Amendments):
            value.undo_on(twin, trainer)
            del vars(twin)[name]
    return twin


def _take_back(owner: object, name: Any, before: object, ours: object) -> None:
    if vars(owner).get(name) is not ours:  # the user has set it since
        return
    if before is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = before
