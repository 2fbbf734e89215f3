"""Follow the numbers that a step reads from fake tensors, to tell one that steers it from one that it logs.

`loss.item()` gives an `Unknown`. It is no subclass of a number, so not even C code can read it unnoticed.
Arithmetic gives another one, and formatting gives a text that is no number. Every other use is a guess.
"""

import dis
import math
import numbers
import operator
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch

from hpo_batch._torch.fake import FakeTensor
from hpo_batch.patching import patched
from hpo_batch.trace.recorder import Recorder
from hpo_batch.user_code import is_users_code, reachable

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BARE_CONVERSION = re.compile(r"\s*%[-+#\d. ]*[a-zA-Z]\s*")  # its text can be parsed, as in float("%.3f" % x)
_FORMATTED_NUMBER = -1  # so that a name like "head%d" finds nothing, and the trace starts again


class Unknown:
    """A guessed number, which counts as a guess only when something depends on it."""

    __slots__ = ("_guess",)
    recorder: Recorder | None = None  # of the present trace: a number may outlive its own

    def __init__(self, guess: Any) -> None:
        self._guess = guess

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Loggers ask `isinstance(value, float)`."""
        return type(self._guess)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._guess, name)
        _count_guess()
        return attribute

    def __format__(self, spec: str = "") -> str:
        text = format(self._guess, spec)
        return text if Unknown.recorder is None else _UnknownText("?")

    __str__ = __repr__ = __format__

    def __round__(self, digits: int | None = None) -> "Unknown":
        return Unknown(round(self._guess, digits))

    def __abs__(self) -> "Unknown":
        return Unknown(abs(self._guess))

    def __neg__(self) -> "Unknown":
        return Unknown(-self._guess)

    def __reduce__(self) -> tuple[Any, ...]:
        return Unknown, (self._guess,)

    def __bool__(self) -> bool:
        return bool(_used(self))

    def __hash__(self) -> int:
        return hash(_used(self))

    def __index__(self) -> int:
        return operator.index(_used(self))

    def __int__(self) -> int:
        return int(_converted(self, sys._getframe(1)))

    def __float__(self) -> float:
        return float(_converted(self, sys._getframe(1)))


class _UnknownText(str):
    """An unknown number's text. Comparing it, as in `"nan" in str(loss)`, counts as a guess."""

    def __hash__(self) -> int:
        _count_guess()
        return super().__hash__()

    def __eq__(self, other: object) -> bool:
        _count_guess()
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __contains__(self, part: str) -> bool:  # type: ignore[override]
        _count_guess()
        return super().__contains__(part)


def _count_guess() -> None:
    if Unknown.recorder is not None:
        Unknown.recorder.guesses += 1


def _guess_of(value: Any) -> Any:
    return value._guess if type(value) is Unknown else value


def _used(value: Any) -> Any:
    if type(value) is Unknown:
        _count_guess()
    return _guess_of(value)


def _converted(value: Any, caller: FrameType) -> Any:
    is_formatted = type(value) is Unknown and caller.f_lasti in _percent_formats(caller.f_code)
    return _FORMATTED_NUMBER if is_formatted and Unknown.recorder is not None else _used(value)


@lru_cache(maxsize=256)
def _percent_formats(code: CodeType) -> frozenset[int]:
    """The offsets of its `%` operators. One that converts a number is formatting it, as `logging` does."""
    if any(isinstance(text, str) and _BARE_CONVERSION.fullmatch(text) for text in code.co_consts):
        return frozenset()
    steps = dis.get_instructions(code)
    return frozenset(step.offset for step in steps if (step.opname, step.argrepr) == ("BINARY_OP", "%"))


def _operator(name: str, *, is_reflected: bool = False) -> Callable[[Unknown, Any], Any]:
    def method(self: Unknown, other: Any) -> Any:
        operands = (other, self) if is_reflected else (self, other)
        if name in _ARITHMETIC and isinstance(other, numbers.Real):
            return Unknown(getattr(operator, name)(*map(_guess_of, operands)))
        return getattr(operator, name)(*map(_used, operands))  # a comparison, a tensor, a list to repeat

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(Unknown, f"__{_name}__", _operator(_name))
for _name in _ARITHMETIC:
    setattr(Unknown, f"__r{_name}__", _operator(_name, is_reflected=True))


class _FloatType(type):
    """Makes a stand-in for `float`, since the real one turns whatever it is given into a plain number."""

    def __call__(cls, value: Any = 0.0) -> Any:
        number = value.item() if isinstance(value, FakeTensor) else value
        return Unknown(float(number._guess)) if type(number) is Unknown else float(number)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, float)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is float

    def __hash__(cls) -> int:
        return hash(float)


_FLOAT = _FloatType("float", (float,), {"dtype": np.dtype(float)})  # NumPy reads this in `dtype=float`


class NumberTracker:
    """Hands out unknown numbers during a trace.

    Attributes:
        has_interfered: Whether the step met one of our stand-ins. If it then raises, that may be our doing.
    """

    def __init__(self, recorder: Recorder, *, is_on: bool) -> None:
        self.has_interfered = False
        self._recorder, self._is_on = recorder, is_on

    @contextmanager
    def tracking(self, *roots: object) -> Iterator[None]:
        """`float(loss)` is followed in the modules of the functions that the roots can reach."""
        with ExitStack() as stack:
            stack.enter_context(patched(Unknown, "recorder", self._recorder))
            stack.enter_context(patched(FakeTensor, "__format__", _format_tensor))
            if self._is_on:
                exp = math.exp  # of a loss, it is a perplexity
                stack.enter_context(patched(math, "exp", lambda x: _like(x, exp(_guess_of(x)))))
                stack.enter_context(patched(FakeTensor, "item", lambda fake: self._item(fake)))
                stack.enter_context(patched(FakeTensor, "__float__", _tensor_as_float))
                for namespace in _namespaces_that_call_float(roots):
                    self.has_interfered = True
                    namespace["float"] = _FLOAT
                    stack.callback(namespace.pop, "float")
                stack.callback(self._leave_plain_numbers, roots)
            yield

    def _leave_plain_numbers(self, roots: tuple[object, ...]) -> None:
        """An inline trace shares the user's globals, where a running total may have become unknown."""
        for item in reachable(*roots) if self.has_interfered else ():
            holder = item.__globals__ if isinstance(item, FunctionType) else getattr(item, "__dict__", item)
            if isinstance(holder, dict):
                for key in [key for key, value in holder.items() if type(value) is Unknown]:
                    holder[key] = holder[key]._guess
            elif isinstance(holder, list | deque):
                for index in [index for index, value in enumerate(holder) if type(value) is Unknown]:
                    holder[index] = holder[index]._guess

    def _item(self, fake: FakeTensor) -> Any:
        guesses = self._recorder.guesses
        value = torch.Tensor.item(fake)
        if self._recorder.guesses == guesses or isinstance(value, bool):  # `flag is True` would go unseen
            return value
        self._recorder.guesses, self.has_interfered = guesses, True
        return Unknown(value)


def _like(number: Any, value: float) -> Any:
    return Unknown(value) if type(number) is Unknown else value


def _tensor_as_float(fake: FakeTensor) -> float:
    return float(_converted(fake.item(), sys._getframe(1)))


def _format_tensor(fake: FakeTensor, spec: str) -> str:
    """Torch formats only a real scalar as a number."""
    return format(fake.item(), spec) if spec and not fake.ndim else object.__format__(fake, spec)


def _namespaces_that_call_float(roots: tuple[object, ...]) -> list[dict[str, Any]]:
    """The user's modules that name `float`, unless `type(x) is float` would notice our stand-in there."""
    found, compared = {}, set()
    for function in reachable(*roots):
        if (
            isinstance(function, FunctionType)
            and is_users_code(function)
            and "float" not in function.__globals__
        ):
            for following in _after_float(function.__code__):
                found[id(function.__globals__)] = function.__globals__
                if following == "IS_OP":
                    compared.add(id(function.__globals__))
    return [namespace for key, namespace in found.items() if key not in compared]


def _after_float(code: CodeType) -> Iterator[str]:
    """The operation that follows each use of the name `float`."""
    if "float" in code.co_names:
        for step, following in pairwise(dis.get_instructions(code)):
            if (step.opname, step.argval) == ("LOAD_GLOBAL", "float"):
                yield following.opname
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _after_float(inner)
