"""A layer whose forward and backward passes launch a Triton kernel."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _double_kernel(source, target, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + at, 2 * tl.load(source + at, mask=at < count), mask=at < count)


def _double(tensor):
    source = tensor.contiguous()
    target = torch.empty_like(source)
    _double_kernel[(triton.cdiv(source.numel(), BLOCK),)](source, target, source.numel(), BLOCK)
    return target


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return _double(tensor)

    @staticmethod
    def backward(context, gradient):
        return _double(gradient)


class Doubled(torch.nn.Module):
    def forward(self, tensor):
        return _Double.apply(tensor)
