"""Kernels for 2x2 max-pooling. `windows` lists the four positions behind each output position."""

from fedmeta.arrays import Floats, Indices
from fedmeta.learning.engines.cpu.jit import kernel
from fedmeta.learning.engines.cpu.simd import load16, maximum, store, where_positive


@kernel
def pool(out: Floats, x: Floats, windows: Indices) -> None:
    stride = len(out) // len(windows)
    for position in range(len(windows)):
        a, b = windows[position, 0] * stride, windows[position, 1] * stride
        c, d = windows[position, 2] * stride, windows[position, 3] * stride
        for i in range(0, stride, 16):
            upper = maximum(load16(x, a + i), load16(x, b + i))
            lower = maximum(load16(x, c + i), load16(x, d + i))
            store(out, position * stride + i, maximum(upper, lower))


@kernel
def unpool(errors: Floats, pooled_errors: Floats, x: Floats, windows: Indices) -> None:
    """Hand each gradient to the first of its window's greatest values, as PyTorch does."""
    stride = len(pooled_errors) // len(windows)
    if 4 * len(pooled_errors) < len(errors):  # an odd side
        errors[:] = 0
    for position in range(len(windows)):
        a, b = windows[position, 0] * stride, windows[position, 1] * stride
        c, d = windows[position, 2] * stride, windows[position, 3] * stride
        for i in range(0, stride, 16):
            xa, xb, xc, xd = load16(x, a + i), load16(x, b + i), load16(x, c + i), load16(x, d + i)
            whole = load16(pooled_errors, position * stride + i)
            # Each part is the whole or zero, so the differences are exact.
            lower = where_positive(maximum(xc, xd) - maximum(xa, xb), whole)
            upper = whole - lower
            to_b, to_d = where_positive(xb - xa, upper), where_positive(xd - xc, lower)
            store(errors, a + i, upper - to_b)
            store(errors, b + i, to_b)
            store(errors, c + i, lower - to_d)
            store(errors, d + i, to_d)
