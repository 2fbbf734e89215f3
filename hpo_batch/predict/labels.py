"""A recorder that also takes down what each allocation is. Only `explain` pays for that."""

import math
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hpo_batch._torch.compat import is_in_backward, next_node_number, running_node_number
from hpo_batch._torch.fake import FakeTensorMode
from hpo_batch.data.containers import tensors_of
from hpo_batch.device.storages import storages_of, tensors_in
from hpo_batch.device.trace_target import TraceTarget
from hpo_batch.predict.changes import Parts
from hpo_batch.step.blocks import is_inside
from hpo_batch.step.training_loop import TrainingLoop
from hpo_batch.trace.recorder import Recorder

Phase = Literal["forward", "backward", "optimizer"]


@dataclass(slots=True)
class Label:
    """One allocation.

    Attributes:
        module: Its name in the model; empty for the model itself, and outside it.
        part: A part of a `Breakdown`.
        phase: When it was made.
    """

    module: str
    operation: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    part: str
    phase: Phase


@dataclass
class Labels:
    """What a labelled trace adds to a plain one.

    Attributes:
        allocations: In their order.
        classes: The class of each module, by its name.
        recomputed: The modules that ran again during a backward pass.
        updates: How often an optimizer stepped.
    """

    allocations: list[Label] = field(default_factory=list)
    classes: dict[str, str] = field(default_factory=dict)
    recomputed: set[str] = field(default_factory=set)
    updates: int = 0
    parts: Parts | None = None


class LabellingRecorder(Recorder):
    """A recorder that holds on to no tensor, so its events and digest are those of a plain one."""

    def __init__(self, target: TraceTarget, mode: FakeTensorMode) -> None:
        super().__init__(target, mode)
        self.labels: Labels = Labels()
        self._thread = threading.get_ident()
        self._names: dict[int, str] = {}
        self._running: list[str] = []  # the modules whose forward has not returned
        # From each of these autograd nodes on, the nodes are those of the module at the same place.
        self._first_nodes, self._node_modules = [0], [""]
        self._is_updating = False
        self._operation = ""
        self._inputs: list[torch.Tensor] = []
        self._input_ids: set[int] = set()
        self._made = 0  # results of this operation so far

    @contextmanager
    def watching(self, loop: TrainingLoop) -> Iterator[None]:
        """The hooks are global, since a hook of its own takes a transformer layer off its fast path."""
        modules = dict(loop.model.named_modules())
        self._names = {id(module): name for name, module in modules.items()}
        self.labels.classes = {name: type(module).__name__ for name, module in modules.items()}
        self.labels.parts = Parts.of(loop)
        self._label_lasting(loop.model, loop.optimizers)

        def start_update(*_: object) -> None:
            self._is_updating |= threading.get_ident() == self._thread

        def end_update(optimizer: Optimizer, *_: object) -> None:
            if threading.get_ident() == self._thread:
                self._is_updating = False
                self.labels.updates += 1
                self._label_lasting(loop.model, [optimizer])

        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._enter_module))
            stack.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
            stack.enter_context(register_optimizer_step_pre_hook(start_update))
            stack.enter_context(register_optimizer_step_post_hook(end_update))
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":  # these also come within an operation
            return super().__torch_dispatch__(op, types, args, kwargs)
        self._operation, self._made = _plain_name(op.overloadpacket.__name__), 0
        self._inputs = list(tensors_in([args, *(kwargs or {}).values()]))
        self._input_ids = set(map(id, self._inputs))
        try:
            return super().__torch_dispatch__(op, types, args, kwargs)
        finally:
            self._operation, self._inputs = "", []

    def allocate(self, size_bytes: int, **options: Any) -> int:
        """Until it turns out to be a tensor's, an allocation is a kernel's own."""
        operation = f"{self._operation} workspace".strip()
        label = Label(self._module(), operation, (size_bytes,), torch.uint8, "other", self._phase())
        self.labels.allocations.append(label)
        return super().allocate(size_bytes, **options)

    def count(self, tensors: Iterable[torch.Tensor], *args: Any, **options: Any) -> None:
        allocations = self.labels.allocations
        for tensor in tensors:
            before = len(allocations)
            super().count([tensor], *args, **options)
            if len(allocations) > before:
                self._describe(allocations[-1], tensor)

    def _describe(self, label: Label, tensor: torch.Tensor) -> None:
        label.shape, label.dtype = tuple(tensor.shape), tensor.dtype
        if not self._operation or id(tensor) in self._input_ids:  # a teacher's weights, a table in a closure
            label.operation, label.part = (
                "weights" if isinstance(tensor, nn.Parameter) else "buffer",
                "weights",
            )
            return
        label.operation, label.part = (
            self._operation,
            "optimizer" if label.phase == "optimizer" else "activations",
        )
        if label.phase == "backward" and not self._running and "backward" not in label.operation:
            label.operation += " in backward"
        if source := self._source_of(tensor):
            if math.prod(source.shape) == tensor.numel() and len(source.shape) > tensor.ndim:
                label.shape = source.shape
            # What a loss makes of the logits belongs with them. Within a numbered block, the block says more.
            if is_inside(source.module, label.module) and not any(
                map(str.isdecimal, label.module.split("."))
            ):
                label.module = source.module
        elif label.operation in ("to", "clone") and not self._running and not self._label_of(self._inputs[0]):
            label.operation = "batch"
        self._made += 1

    def _source_of(self, tensor: torch.Tensor) -> Label | None:
        """The label of an input of the same size. A multi-tensor kernel's results follow its first list."""
        for other in chain(self._inputs[self._made : self._made + 1], self._inputs):
            is_alike = other.numel() == tensor.numel() and other.shape[-1:] == tensor.shape[-1:]
            if is_alike and (label := self._label_of(other)):
                return label
        return None

    def _label_of(self, tensor: torch.Tensor) -> Label | None:
        numbers = [self._numbers[key] for key in storages_of([tensor]) if key in self._numbers]
        return self.labels.allocations[numbers[0]] if numbers else None

    def _label_lasting(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        """Only an update shows which tensors are gradients and optimizer state."""

        def relabel(tensor: torch.Tensor | None, name: str, operation: str, part: str) -> None:
            if tensor is not None and (label := self._label_of(tensor)):
                label.module, label.operation, label.part = name.rpartition(".")[0], operation, part
                if math.prod(label.shape) == tensor.numel():  # else it is a view of a flat buffer
                    label.shape = tuple(tensor.shape)

        for name, buffer in model.named_buffers():
            relabel(buffer, name, "buffer", "weights")
        for name, parameter in model.named_parameters():
            relabel(parameter, name, "weights", "weights")
            relabel(parameter.grad, name, "gradient", "gradients")
            for state in tensors_of([optimizer.state.get(parameter) for optimizer in optimizers]):
                relabel(state, name, "optimizer state", "optimizer")

    def _enter_module(self, module: nn.Module, _inputs: object) -> None:
        if threading.get_ident() != self._thread:
            return
        outer = self._running[-1] if self._running else ""
        if type(module).__module__ == nn.CrossEntropyLoss.__module__:
            name = outer  # so that it reads as the function would
        else:
            name = self._names.get(id(module), outer or type(module).__name__)
        if is_in_backward():
            self.labels.recomputed.add(name)
        self._running.append(name)
        self._start_nodes()

    def _leave_module(self, _module: nn.Module, _inputs: object, output: object) -> None:
        if threading.get_ident() != self._thread or not self._running:
            return
        if isinstance(output, torch.Tensor) and (label := self._label_of(output)):
            # A linear layer computes on a matrix, and returns a view that has the batch's axes.
            is_own = label.module == self._running[-1] and label.part == "activations"
            if is_own and math.prod(label.shape) == output.numel():
                label.shape = tuple(output.shape)
        self._running.pop()
        self._start_nodes()

    def _start_nodes(self) -> None:
        self._first_nodes.append(next_node_number())
        self._node_modules.append(self._running[-1] if self._running else "")

    def _module(self) -> str:
        if self._running:
            return self._running[-1]
        node = running_node_number()
        return "" if node is None else self._node_modules[bisect_right(self._first_nodes, node) - 1]

    def _phase(self) -> Phase:
        if is_in_backward():
            return "backward"
        return "optimizer" if self._is_updating and not self._running else "forward"


def _plain_name(name: str) -> str:
    """An operation as users know it.

    >>> [_plain_name(name) for name in ("_log_softmax_backward_data", "native_layer_norm", "_to_copy")]
    ['log_softmax_backward', 'layer_norm', 'to']
    """
    name = name.strip("_").removeprefix("native_").removeprefix("cudnn_").removesuffix("_data")
    return "to" if name == "to_copy" else name.replace("scaled_dot_product_", "")
