"""The scratch memory of Fourier transforms."""

from itertools import pairwise

from torch import Tensor

from hpo_batch.device.cuda_kernels.call import KernelCall, Rule


def _transform(call: KernelCall) -> None:
    """cuFFT works in one complex copy of the signal. It reads a real one of even length as pairs."""
    if not call.gpu.guesses_libraries:
        return
    tensor, dims, result = call.args[0], call.args[1], call.results[0]
    signal, spectrum = (tensor, result) if result.is_complex() else (result, tensor)
    is_paired = not signal.is_complex() and signal.shape[dims[-1]] % 2 == 0
    call.allocate_results()
    # The transform to real numbers overwrites its input.
    is_copied = not result.is_complex() or not _has_one_batch_stride(tensor, dims)
    call.scratch(tensor.nbytes if is_copied else 0)
    call.scratch(spectrum.nbytes if is_paired else signal.numel() * spectrum.itemsize)


def _has_one_batch_stride(tensor: Tensor, dims: list[int]) -> bool:
    """Whether the dimensions that are not transformed can be seen as one."""
    layout = zip(tensor.stride(), tensor.shape, strict=True)
    others = sorted(pair for dim, pair in enumerate(layout) if dim not in dims and pair[1] > 1)
    return all(stride * size == outer for (stride, size), (outer, _) in pairwise(others))


RULES: dict[str, Rule] = dict.fromkeys(["_fft_r2c", "_fft_c2r", "_fft_c2c"], _transform)
