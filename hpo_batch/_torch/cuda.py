"""The private APIs of torch's CUDA state that we use. `tests/study/test_overruns.py` notices a change."""

import torch


def has_context(index: int) -> bool:
    return torch.cuda.is_initialized() and bool(vars(torch._C)["_cuda_hasPrimaryContext"](index))
