"""Ordering points along a Hilbert curve, so that any run of them is compact in space."""

import numpy as np

from sumi_refiner.ops.numba_backend.compiling import helper, kernel
from sumi_refiner.ops.numba_backend.lanes import WIDTH, Lanes, load, spread, store, where

MOST_BITS = 8  # Of a cell's position on each axis.
CROWDED = 2 * WIDTH  # A cell with more points than this gets a finer grid of its own.


@helper
def curve_order(points: np.ndarray) -> np.ndarray:
    """Return the int32 rows of the finite (N, 3) `points` in curve order; equal points keep their order."""
    lists = np.empty((4, len(points) + WIDTH), np.int32)
    rows, keys, spare_rows, spare_keys = lists[0], lists[1], lists[2], lists[3]
    counts = np.empty((2, 1 << (3 * MOST_BITS // 2)), np.int32)
    runs = np.empty((len(points) // CROWDED + 1, 2), np.int64)
    return rows[: _sort_rows(points, rows, keys, spare_rows, spare_keys, counts, runs)]


@kernel
def _sort_rows(
    points: np.ndarray,
    rows: np.ndarray,
    keys: np.ndarray,
    spare_rows: np.ndarray,
    spare_keys: np.ndarray,
    counts: np.ndarray,
    runs: np.ndarray,
) -> int:
    finite = 0
    for row in range(len(points)):
        rows[np.uint64(finite)] = row
        finite += points[row, 0] * 0 + points[row, 1] * 0 + points[row, 2] * 0 == 0

    runs[0, 0], runs[0, 1] = 0, finite
    waiting = 1 if finite > WIDTH else 0
    while waiting:
        waiting -= 1
        start, size = runs[waiting, 0], runs[waiting, 1]
        run = rows[start : start + size]
        bits = 2  # Enough for a point or so in each cell that a surface passes through.
        while bits < MOST_BITS and 4 << (2 * bits) < size:
            bits += 1
        if not _find_cells(points, run, bits, keys):
            continue
        for block in range((size + WIDTH - 1) // WIDTH):
            store(keys, block, _hilbert_position(load(keys, block), bits))
        _radix_sort(keys, run, spare_keys, spare_rows, counts, (3 * bits + 1) // 2)

        # Outliers or dense clusters put many points in one cell, where they are still in no order.
        first = 0
        while first + CROWDED < size:
            end = first + 1
            if keys[first] == keys[first + CROWDED]:
                while end < size and keys[end] == keys[first]:
                    end += 1
                runs[waiting, 0], runs[waiting, 1] = start + first, end - first
                waiting += 1
            first = end
    return finite


@helper
def _find_cells(points: np.ndarray, rows: np.ndarray, bits: int, cells: np.ndarray) -> bool:
    """Pack each row's (x, y, z) cell into three bytes, or return False if no grid can part the points."""
    low_x = high_x = points[rows[0], 0]
    low_y = high_y = points[rows[0], 1]
    low_z = high_z = points[rows[0], 2]
    for place in range(len(rows)):
        row = np.uint32(rows[place])
        x, y, z = points[row, 0], points[row, 1], points[row, 2]
        low_x, high_x = x if x < low_x else low_x, x if x > high_x else high_x
        low_y, high_y = y if y < low_y else low_y, y if y > high_y else high_y
        low_z, high_z = z if z < low_z else low_z, z if z > high_z else high_z
    extent = high_x - low_x if high_x - low_x > high_y - low_y else high_y - low_y
    extent = extent if extent > high_z - low_z else high_z - low_z
    if not 1e-300 < extent < np.inf:
        return False
    scale = ((1 << bits) - 0.01) / extent
    for place in range(len(rows)):
        row = np.uint32(rows[place])
        cells[place] = (
            np.int32((points[row, 0] - low_x) * scale) << 16
            | np.int32((points[row, 1] - low_y) * scale) << 8
            | np.int32((points[row, 2] - low_z) * scale)
        )
    return True


@helper
def _hilbert_position(cells: Lanes, bits: int) -> Lanes:
    """Map packed cells to their places on the curve (Skilling, "Programming the Hilbert curve", 2004)."""
    x, y, z = cells >> 16, cells >> 8, cells
    zero = position = spread(np.int32(0))
    for level in range(bits - 1, -1, -1):
        bit_x, bit_y, bit_z = x >> level & 1, y >> level & 1, z >> level & 1
        position = position << 3 | bit_x << 2 | bit_y << 1 | bit_z
        finer = spread(np.int32((1 << level) - 1))
        x = where(bit_x == 1, x ^ finer, x)
        swapped = (x ^ y) & finer
        x, y = x ^ where(bit_y == 1, finer, swapped), y ^ where(bit_y == 1, zero, swapped)
        swapped = (x ^ z) & finer
        x, z = x ^ where(bit_z == 1, finer, swapped), z ^ where(bit_z == 1, zero, swapped)
    for shift in range(5):  # Decode the Gray code.
        position = position ^ position >> (1 << shift)
    return position


@helper
def _radix_sort(
    keys: np.ndarray,
    rows: np.ndarray,
    spare_keys: np.ndarray,
    spare_rows: np.ndarray,
    counts: np.ndarray,
    digit_bits: int,
) -> None:
    """Sort `rows` and their two-digit `keys` in place, stably. Unsigned indices skip numba's wrap-around."""
    mask = (1 << digit_bits) - 1
    for digit in range(mask + 1):
        counts[0, digit] = counts[1, digit] = 0
    for place in range(len(rows)):
        counts[0, np.uint32(keys[place] & mask)] += 1
        counts[1, np.uint32(keys[place] >> digit_bits)] += 1
    for turn in range(2):
        total = 0
        for digit in range(mask + 1):
            total, counts[turn, digit] = total + counts[turn, digit], total
        for place in range(len(rows)):
            key = keys[place]
            bucket = np.uint32(key >> (turn * digit_bits) & mask)
            target = np.uint32(counts[turn, bucket])
            counts[turn, bucket] = target + 1
            spare_keys[target], spare_rows[target] = key, rows[place]
        keys, spare_keys, rows, spare_rows = spare_keys, keys, spare_rows[: len(rows)], rows
