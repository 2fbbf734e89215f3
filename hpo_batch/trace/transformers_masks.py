"""Make transformers choose its attention mask on fake tensors as it does on real ones.

It leaves the mask out of a batch with no padding, and so takes another kernel. For a fake tensor it does not
look, so padded and unpadded batches would share a signature, although one needs far more memory.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType

from torch import Tensor

from hpo_batch.patching import patched_in_this_thread
from hpo_batch.trace.result import NeedsValues

_MODULES = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")
_FIND_PACKED = "find_packed_sequence_indices"


def real_mask_choices(has_values: bool) -> ExitStack:
    def is_tracing(tensor: Tensor | None = None) -> bool:
        if not has_values and tensor is not None:
            raise NeedsValues
        return False

    stack = ExitStack()
    for module in filter(None, map(sys.modules.get, _MODULES)):
        if hasattr(module, "is_tracing"):
            stack.enter_context(patched_in_this_thread(module, "is_tracing", is_tracing))
            if find := getattr(module, _FIND_PACKED, None):
                find_packed = partial(_find_packed, module, find)
                stack.enter_context(patched_in_this_thread(module, _FIND_PACKED, find_packed))
    return stack


def _find_packed(module: ModuleType, find: Callable[[Tensor], object], positions: Tensor) -> object:
    """Positions that all samples share are the model's own. No batch changes them, so they are not read."""
    if positions.stride(0):
        return find(positions)
    with patched_in_this_thread(module, "is_tracing", lambda _: True):
        return find(positions)
