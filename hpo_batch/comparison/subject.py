"""What the comparisons of a split and of a lower validation size share. They run in the worker.

A comparison looks at values, which the signature does not hold, so its result is never stored.
"""

import gc
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from hpo_batch._torch.distributed import local_part
from hpo_batch.comparison.repeatable import SameDraws, repeatable
from hpo_batch.data.containers import map_tensors, tensors_of
from hpo_batch.device.base import Device
from hpo_batch.device.failures import is_out_of_memory
from hpo_batch.records import Comparison
from hpo_batch.rng import seed_generators
from hpo_batch.step.checkpointing import checkpoint_blocks
from hpo_batch.step.tasks import Sources
from hpo_batch.step.training_loop import TrainingLoop, build_model, placed
from hpo_batch.worker.payload import Payload

_WEIGHT_IN_PLACE_OF_ZERO = 0.05
_SMALLEST_SCALE = 0.1


class Subject:
    """A copy of the workload, on which every pass starts from the same state."""

    def __init__(self, loop: TrainingLoop, sources: Sources, *, is_fallback: bool) -> None:
        self.loop, self.sources, self.is_fallback = loop, sources, is_fallback
        self.draws, self.is_as_given = SameDraws(), False
        self._buffers = [(buffer, buffer.to("cpu", copy=True)) for buffer in _ready(loop.model.buffers())]
        with torch.no_grad():
            # Behind a layer that starts at zero all samples look alike, until training has begun.
            for parameter in _ready(loop.model.parameters()):
                if parameter.requires_grad and not (local := local_part(parameter)).any():
                    local.normal_(std=_WEIGHT_IN_PLACE_OF_ZERO)

    def ways_to_run(self) -> Iterator[None]:
        """First the way that shows a small difference best and then, for a step that fails so, the user's.

        The first has no autocast, whose rounding would hide the difference, and inputs that are less alike.
        """
        for is_as_given in (False, True):
            self.is_as_given, self.draws = is_as_given, SameDraws()
            yield

    def varied(self, batch: Any) -> Any:
        """Zeros, or noise that averages out, hide a coupling. So each sample gets its own scale."""
        floats = (part for part in tensors_of(batch) if part.is_floating_point() and part.ndim)
        inputs = next((part for part in floats if part.layout is torch.strided and not part.is_nested), None)
        if self.is_as_given or inputs is None:
            return batch
        scales = torch.linspace(1, _SMALLEST_SCALE, len(inputs)).reshape(-1, *[1] * (inputs.ndim - 1))
        values = inputs.detach() if inputs.any() else torch.rand_like(inputs)
        scaled = (values * scales).to(inputs.dtype).requires_grad_(inputs.requires_grad)
        return map_tensors(batch, lambda part: scaled if part is inputs else part)

    @contextmanager
    def one_pass(self, seed: int = 0) -> Iterator[None]:
        with torch.no_grad():
            for buffer, before in self._buffers:
                if buffer.shape == before.shape:
                    buffer.copy_(before)
        with repeatable(self.draws, seed, autocasts=self.is_as_given):
            yield


def compare(
    payload: Payload,
    *,
    question: Callable[[Subject], Comparison],
    checkpointed_blocks: int,
    device: Device,
    allowed_bytes: int,
    tensor_data: str | bytes,
    own_process: bool,
) -> Comparison:
    """Answer the question on the device or, if a GPU has no room for that, on the host."""

    def answer(name: str) -> Comparison:
        payload.forget_values()
        seed_generators(0)
        with open(tensor_data, "rb") if isinstance(tensor_data, str) else io.BytesIO(tensor_data) as file:
            work, sources, _ = payload.open_real(file, name, ())
        model = build_model(work)
        checkpoint_blocks(model, checkpointed_blocks)
        loop = TrainingLoop(work, placed(work, model, name), name)
        loop.forget_optimizers()
        return question(Subject(loop, sources, is_fallback=name != device.name))

    is_gpu, computes = device.name != "cpu", True
    with payload.ranks():
        try:
            with device.enforce(allowed_bytes, own_process=own_process) if allowed_bytes else nullcontext():
                if computes := _computes_values(device.name):
                    return answer(device.name)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        if not is_gpu:
            return Comparison(obstacle="there is no room for it")
        gc.collect()
        on_host = answer("cpu")
    if not on_host.obstacle:
        return on_host
    if computes:
        return Comparison(obstacle=f"the GPU has no room for it, and on the CPU {on_host.obstacle}")
    return Comparison(batch_norm=on_host.batch_norm)  # where nothing is computed, no score can change


def _ready(tensors: Iterator[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]


def _computes_values(device: str) -> bool:
    """An emulated GPU counts memory, and its kernels do nothing."""
    return (torch.full((2,), 3.0, device=device) * 7).tolist() == [21, 21]
