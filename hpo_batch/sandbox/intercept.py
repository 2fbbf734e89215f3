"""Change what a function object does, for the length of a block.

Setting `os.replace = ...` misses every reference that was taken earlier, by `from os import replace` or a
default argument, and a module that is imported meanwhile keeps the replacement for good. So the function
object itself is changed: all references to it follow at once, and all are right again afterwards.
"""

import ctypes
import importlib.abc
import os
import struct
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from hpo_batch.patching import patched

# A wrapper gets the original function, and then the call's arguments.
Wrapper = Callable[..., Any]

# CPython's PyCFunctionObject, after its header: m_ml, m_self, m_module, m_weakreflist, vectorcall.
_HEADER, _WORD = object.__basicsize__, struct.calcsize("P")
_METH_VARARGS_KEYWORDS, _METH_METHOD = 0x3, 0x200
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 4)(
    ("PyCMethod_New", ctypes.pythonapi)
)
_incref = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_decref = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_DecRef", ctypes.pythonapi))
# A built-in function's hash changes with it, and these sets say what each of `os`'s functions supports.
_SETS = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)


def intercepted(function: Any, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Send every call of a Python or a built-in function through the wrapper.

    >>> from math import floor
    >>> with intercepted(floor, lambda original, number: -original(number)):
    ...     floor(2.5)
    -2
    """
    return (_builtin if isinstance(function, BuiltinFunctionType) else _python)(function, wrapper)


@contextmanager
def intercepted_attribute(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """The same by name, which also reaches a method of a native class. A missing attribute is left alone."""
    function = getattr(owner, name, None)
    function = getattr(function, "__func__", function)
    with ExitStack() as stack:
        if isinstance(function, FunctionType | BuiltinFunctionType):
            stack.enter_context(intercepted(function, wrapper))
        elif function is not None:
            stack.enter_context(
                patched(owner, name, lambda *args, **named: wrapper(function, *args, **named))
            )
        yield


@contextmanager
def on_import(names: Collection[str], enter: Callable[[ModuleType, ExitStack], None]) -> Iterator[None]:
    """Call `enter` for each of these modules: now if it is loaded, or else when the block imports it."""
    with ExitStack() as stack:
        for name in names:
            if module := sys.modules.get(name):
                enter(module, stack)
        watcher = _ImportWatcher(names, lambda module: enter(module, stack))
        sys.meta_path.insert(0, watcher)
        try:
            yield
        finally:
            watcher.names = ()
            sys.meta_path = [finder for finder in sys.meta_path if finder is not watcher]


@contextmanager
def _python(function: FunctionType, wrapper: Wrapper) -> Iterator[None]:
    code, defaults = function.__code__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = defaults
    function.__kwdefaults__ = (defaults or {}) | {"_hpo_batch_call": partial(wrapper, original)}
    function.__code__ = _forwarding_code(len(code.co_freevars))
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults


@cache
def _forwarding_code(cell_count: int) -> CodeType:
    """A function accepts only code with as many free variables as its closure has."""
    cells = ", ".join(f"cell{index}" for index in range(cell_count))
    scope: dict[str, Any] = {}
    source = (
        f"def enclose({cells}):\n"
        f"    def forward(*args, _hpo_batch_call, **named):\n"
        f"        return _hpo_batch_call(*args, **named)\n"
        f"        [{cells}]\n"
        f"    return forward"
    )
    exec(compile(source, os.path.join(os.path.dirname(__file__), "<intercepted>"), "exec"), scope)
    return scope["enclose"](*range(cell_count)).__code__  # type: ignore[no-any-return]


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Receiver(ModuleType):
    """The `__self__` of an intercepted built-in. As it is a module, the function still pickles by name."""

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return self.call(*args, **named)


@cache
def _calling_its_self(name: str) -> _MethodDef:
    """`PyObject_Call(self, args, kwargs)` has the very signature of a built-in function's C code."""
    return _MethodDef(
        name.encode(), ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p), _METH_VARARGS_KEYWORDS
    )


@contextmanager
def _builtin(function: BuiltinFunctionType, wrapper: Wrapper) -> Iterator[None]:
    layout = BuiltinFunctionType.__basicsize__, BuiltinFunctionType.__weakrefoffset__
    if layout != (_HEADER + 5 * _WORD, _HEADER + 3 * _WORD):
        raise RuntimeError(f"hpo_batch does not know the built-in functions of Python {sys.version}.")
    fields = (
        memoryview((ctypes.c_char * (5 * _WORD)).from_address(id(function) + _HEADER)).cast("B").cast("P")
    )
    definition, owner, module, _, vectorcall = fields.tolist()
    has_class = _MethodDef.from_address(definition).flags & _METH_METHOD
    kind = ctypes.c_void_p.from_address(id(function) + _HEADER + 5 * _WORD).value if has_class else None
    receiver = _Receiver(function.__module__ or "")
    vars(receiver)["call"] = partial(wrapper, _new_builtin(definition, owner, module, kind))
    forwarding, sets = (
        ctypes.addressof(_calling_its_self(function.__name__)),
        [s for s in _SETS if function in s],
    )

    def assign(*values: int) -> None:
        for members in sets:
            members.discard(function)
        fields[0], fields[1], fields[4] = values  # no call in between, so no other thread sees half of it
        for members in sets:
            members.add(function)

    _incref(receiver)
    assign(forwarding, id(receiver), 0)
    try:
        yield
    finally:
        assign(definition, owner, vectorcall)
        _decref(receiver)


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, names: Collection[str], imported: Callable[[ModuleType], None]) -> None:
        self.names, self.imported = names, imported

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _WatchedLoader(spec.loader, self)
                return spec
        return None


class _WatchedLoader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader, watcher: _ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if name in self._watcher.names:
            self._watcher.imported(sys.modules[name])
