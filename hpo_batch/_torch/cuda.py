"""The private APIs of torch's CUDA state that we use. `tests/study/test_overruns.py` notices a change."""

import torch


def has_context(index: int) -> bool:
    return torch.cuda.is_initialized() and bool(vars(torch._C)["_cuda_hasPrimaryContext"](index))


def set_device_without_context(index: int) -> None:
    """Unlike `torch.cuda.set_device`. `tests/optimize/test_on_gpus.py` notices a change."""
    torch.cuda.init()
    torch.cuda._maybe_exchange_device(index)


def was_started_before_the_fork() -> bool:
    """Then this process cannot use CUDA."""
    return bool(torch.cuda._is_in_bad_fork())
