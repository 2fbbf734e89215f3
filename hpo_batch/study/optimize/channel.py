"""Messages between the caller and a worker. A worker asks, and the caller answers."""

import io
import os
import pickle
import struct
import threading
import traceback
from collections import UserDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle

from hpo_batch.errors import UsageError

_LENGTH = struct.Struct("!Q")


class RemoteTraceback(Exception):
    """The cause of an error that was raised in the other process. It shows where."""


class Twins:
    """The objects of which both processes have their own version, such as the study or the user's classes.

    They travel as a key. A copy would not be equal to its original, as a categorical choice has to be.
    """

    def __init__(self, objects: Mapping[str | int, object]) -> None:
        self.objects = dict(objects)
        self.keys = {id(item): key for key, item in objects.items()}

    def dumps(self, message: object) -> bytes:
        buffer = io.BytesIO()
        _Pickler(buffer, self).dump(message)
        return buffer.getvalue()

    def loads(self, data: bytes) -> Any:
        return _Unpickler(io.BytesIO(data), self).load()


def twin(key: str | int) -> None:
    """A name in a pickle, for which the unpickler puts the lookup of twins."""


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], twins: Twins) -> None:
        super().__init__(file, protocol=5)
        self._keys = twins.keys

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._keys and obj is not twin:
            return twin, (self._keys[id(obj)],)
        if isinstance(obj, UserDict) and type(obj).__module__.startswith("optuna."):
            return dict, (dict(obj),)  # a trial's attributes, which Optuna reads on first use
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], twins: Twins) -> None:
        super().__init__(file)
        self._objects = twins.objects

    def find_class(self, module: str, name: str) -> Any:
        is_twin = (module, name) == (__name__, "twin")
        return self._objects.__getitem__ if is_twin else super().find_class(module, name)


@dataclass(frozen=True)
class Raised:
    """An exception on its way to the other process."""

    pickled: bytes
    traceback: str

    @classmethod
    def of(cls, error: BaseException, twins: Twins) -> "Raised":
        """It keeps its class, even if its constructor or its attributes do not pickle."""
        text = "".join(traceback.format_exception(error))
        forms = [error, _Rebuilt(type(error), error.args, vars(error))]
        for form in [*forms, *(_Rebuilt(kind, (str(error),), {}) for kind in type(error).__mro__)]:
            with suppress(Exception):
                if str(twins.loads(pickled := twins.dumps(form))) == str(error) or form is not error:
                    break
        return cls(pickled, text)

    def error(self, twins: Twins) -> BaseException:
        error: BaseException = twins.loads(self.pickled)
        error.__cause__ = RemoteTraceback(f"\n{self.traceback}")
        return error


@dataclass(frozen=True)
class _Rebuilt:
    kind: type
    args: tuple[object, ...]
    attributes: dict[str, object]

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.kind, self.args, self.attributes)


def _rebuild(kind: type[BaseException], args: tuple[object, ...], attributes: dict[str, object]) -> object:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def send(file: IO[bytes], data: bytes) -> None:
    file.write(_LENGTH.pack(len(data)) + data)
    file.flush()


def receive(file: IO[bytes]) -> bytes:
    """Raises `EOFError` if the other process has gone."""
    if len(header := file.read(_LENGTH.size)) == _LENGTH.size:
        (size,) = _LENGTH.unpack(header)
        if len(data := file.read(size)) == size:
            return data
    raise EOFError


class Caller:
    """The process that called `hb.optimize`, as a worker sees it. The worker's threads take turns."""

    def connect(self, requests: IO[bytes], replies: IO[bytes], twins: Twins) -> None:
        self._from_caller, self._to_caller, self.twins = requests, replies, twins
        self._pid, self._lock, self._asking_thread = os.getpid(), threading.Lock(), 0

    def is_reachable(self) -> bool:
        """Not from a data loader's process, nor from a finalizer that has interrupted a message."""
        return os.getpid() == getattr(self, "_pid", 0) and self._asking_thread != threading.get_ident()

    def ask(self, topic: str, *args: object) -> Any:
        if not self.is_reachable():
            raise UsageError(
                "Under hb.optimize, only the objective's own process can use the trial and the study. "
                "Suggest the values first, and pass those to a data loader's workers or other processes."
            )
        data = self.twins.dumps((topic, args))
        with self._lock:
            self._asking_thread = threading.get_ident()
            try:
                send(self._to_caller, data)
                data = receive(self._from_caller)
            except (OSError, EOFError):
                os._exit(1)
            finally:
                self._asking_thread = 0
        if isinstance(answer := self.twins.loads(data), Raised):
            raise answer.error(self.twins)
        return answer

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        """Call a function in the caller's process, where each twin among the arguments is the caller's."""
        return self.ask("call", function, *args)


caller = Caller()
