import triton
import triton.language as tl


@triton.jit
def zero(pointer):
    tl.store(pointer, 0.0)
