"""Kernels that cut a cloud into tiles which are compact in space, so that a search can skip most of them."""

import triton
import triton.language as tl

from sumi_refiner.ops.triton_backend.common import (
    INFINITY,
    NO_ROW,
    cloud_length,
    load_points,
    load_rows,
    span,
)

LAST_CELL = tl.constexpr(1023)  # On each axis: ten bits.


@triton.jit(do_not_specialize=["size"])
def morton_keys(
    points: tl.tensor, lengths: tl.tensor, keys: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Write each point's place on a Z-order curve into (B, size) `keys`. One program a block of points."""
    blocks = tl.cdiv(size, BLOCK)
    cloud = (tl.program_id(0) // blocks).to(tl.int64)
    length = cloud_length(lengths, cloud, size)

    # Any grid gives exact results, so an even sample of the cloud is enough to place it.
    x, y, z, usable = load_points(points, cloud, size, length, tl.arange(0, BLOCK) * tl.cdiv(length, BLOCK))
    low_x, high_x = span(x, usable)
    low_y, high_y = span(y, usable)
    low_z, high_z = span(z, usable)
    extent = tl.maximum(tl.maximum(high_x - low_x, high_y - low_y), tl.maximum(high_z - low_z, 1e-30))

    rows = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    x, y, z, usable = load_points(points, cloud, size, length, rows)
    key = (
        _spaced_bits(x - low_x, extent) << 2
        | _spaced_bits(y - low_y, extent) << 1
        | _spaced_bits(z - low_z, extent)
    )
    tl.store(keys + cloud * size + rows, tl.where(usable, key, NO_ROW), mask=rows < size)


@triton.jit
def _spaced_bits(offset: tl.tensor, extent: tl.tensor) -> tl.tensor:
    """Return the number of the cell that holds `offset`, with two zeros after each of its bits."""
    share = offset / extent
    cell = (tl.where(share > 0, tl.minimum(share, 1), 0) * LAST_CELL).to(tl.int32)
    cell = (cell | cell << 16) & 0x030000FF
    cell = (cell | cell << 8) & 0x0300F00F
    cell = (cell | cell << 4) & 0x030C30C3
    return (cell | cell << 2) & 0x09249249


@triton.jit(do_not_specialize=["size", "tile_size"])
def tile_boxes(
    points: tl.tensor,
    lengths: tl.tensor,
    order: tl.tensor,
    boxes: tl.tensor,
    size: tl.tensor,
    tile_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write the low and high x, y and z of each `tile_size` points in `order` into (B, tiles, 3, 2) `boxes`.

    One program a tile. It reads BLOCK points at a time, as a large cloud's tile would not fit in registers.
    """
    tiles = tl.cdiv(size, tile_size)
    cloud = (tl.program_id(0) // tiles).to(tl.int64)
    length = cloud_length(lengths, cloud, size)
    start = tl.program_id(0) % tiles * tile_size
    end = tl.minimum(start + tile_size, size)
    far = tl.full((), INFINITY, points.dtype.element_ty)
    low_x, low_y, low_z, high_x, high_y, high_z = far, far, far, -far, -far, -far
    for first in range(start, end, BLOCK):
        places = first + tl.arange(0, BLOCK)
        rows = load_rows(order, cloud, size, tl.where(places < end, places, size))
        x, y, z, usable = load_points(points, cloud, size, length, rows)
        low_x, high_x = _widened(low_x, high_x, x, usable)
        low_y, high_y = _widened(low_y, high_y, y, usable)
        low_z, high_z = _widened(low_z, high_z, z, usable)
    box = boxes + tl.program_id(0) * 6
    _store_interval(box, low_x, high_x)
    _store_interval(box + 2, low_y, high_y)
    _store_interval(box + 4, low_z, high_z)


@triton.jit
def _widened(low: tl.tensor, high: tl.tensor, values: tl.tensor, usable: tl.tensor) -> tuple:
    least, greatest = span(values, usable)
    return tl.minimum(low, least), tl.maximum(high, greatest)


@triton.jit
def _store_interval(address: tl.tensor, low: tl.tensor, high: tl.tensor) -> None:
    tl.store(address, low)
    tl.store(address + 1, high)
