"""What the Triton kernels share. A `lengths` or `order` pointer may be None, which compiles its use away."""

import triton
import triton.language as tl

NO_ROW = tl.constexpr(2**31 - 1)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def cloud_length(lengths: tl.tensor, cloud: tl.tensor, size: tl.tensor) -> tl.tensor:
    length = size
    if lengths is not None:
        length = tl.load(lengths + cloud).to(tl.int32)
    return length


@triton.jit
def load_rows(order: tl.tensor, cloud: tl.tensor, size: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Return the rows at `places` in a cloud's `order`, or NO_ROW past its end."""
    rows = places
    if order is not None:
        rows = tl.load(order + cloud * size + places, mask=places < size, other=0).to(tl.int32)
    return tl.where(places < size, rows, NO_ROW)


@triton.jit
def load_points(
    points: tl.tensor, cloud: tl.tensor, size: tl.tensor, length: tl.tensor, rows: tl.tensor
) -> tuple:
    """Return the x, y and z of some rows of (B, size, 3) `points`, and which are finite and not padding."""
    start = points + (cloud * size + rows) * 3
    x = tl.load(start, mask=rows < length, other=0)
    y = tl.load(start + 1, mask=rows < length, other=0)
    z = tl.load(start + 2, mask=rows < length, other=0)
    return x, y, z, (rows < length) & (tl.abs(x) < INFINITY) & (tl.abs(y) < INFINITY) & (tl.abs(z) < INFINITY)


@triton.jit
def squared_norm(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return x * x + y * y + z * z


@triton.jit
def span(values: tl.tensor, usable: tl.tensor) -> tuple:
    """Return the least and the greatest usable value; with none, an interval that nothing is near."""
    return tl.min(tl.where(usable, values, INFINITY)), tl.max(tl.where(usable, values, -INFINITY))
