"""A tree of bounding boxes with 16 children a node, so that a node or a leaf is one SIMD operation."""

from typing import NamedTuple

import numpy as np

from sumi_refiner.ops.numba_backend.compiling import helper, kernel
from sumi_refiner.ops.numba_backend.curve import curve_order
from sumi_refiner.ops.numba_backend.lanes import (
    WIDTH,
    Lanes,
    largest,
    load,
    load_points,
    maximum,
    smallest,
    spread,
    store,
)

NO_ROW = np.int32(np.iinfo(np.int32).max)


class Tree(NamedTuple):
    """Node 0 is the root and the children of node n are 16 n + 1 to 16 n + 16. Leaves follow the inner nodes.

    A leaf holds 16 points that are adjacent on the Hilbert curve. The last is filled up with copies of its
    last point, whose row is NO_ROW. An absent child has an empty box and NO_ROW as its lowest row.
    """

    points: np.ndarray  # (leaves, 3, 16)
    rows: np.ndarray  # (leaves, 16): each point's row in the cloud.
    low: np.ndarray  # (inner nodes, 3, 16): the corners of each child's box.
    high: np.ndarray
    lowest_rows: np.ndarray  # (inner nodes, 16): the lowest row under each child, which settles ties.


def build_tree(points: np.ndarray) -> Tree:
    """Build the tree of the finite rows of (N, 3) `points`."""
    order = curve_order(points)
    leaves, inner = tree_size(len(order))
    low, high = np.empty((2, inner, 3, WIDTH), points.dtype)
    rows, lowest_rows = np.empty((leaves, WIDTH), np.int32), np.empty((inner, WIDTH), np.int32)
    tree = Tree(np.empty((leaves, 3, WIDTH), points.dtype), rows, low, high, lowest_rows)
    fill_tree(points, order, tree)
    return tree


@helper
def tree_size(points: int) -> tuple[int, int]:
    """Return how many leaves and inner nodes hold this many points."""
    leaves, inner, level = -(-points // WIDTH), 1, WIDTH
    while level < leaves:
        inner, level = inner + level, level * WIDTH
    return leaves, inner


@kernel
def fill_tree(cloud: np.ndarray, order: np.ndarray, tree: Tree) -> None:
    points, rows, low, high, lowest_rows = tree
    for leaf in range(len(points)):
        for lane in range(WIDTH):
            real = leaf * WIDTH + lane < len(order)
            row = np.uint32(order[np.uint64(leaf * WIDTH + lane if real else len(order) - 1)])
            rows[leaf, lane] = row if real else NO_ROW
            for axis in range(3):
                points[leaf, axis, lane] = cloud[row, axis]

    inner, infinity = len(low), low.dtype.type(np.inf)
    for node in range(inner):
        store(lowest_rows, node, spread(NO_ROW))
        for block in range(3 * node, 3 * node + 3):
            store(low, block, spread(infinity))
            store(high, block, spread(-infinity))
    for node in range(inner + len(points) - 1, 0, -1):
        if node < inner:
            lows, highs, under = load_points(low, node), load_points(high, node), load(lowest_rows, node)
        else:
            lows = highs = load_points(points, node - inner)
            under = load(rows, node - inner)
        parent, lane = parent_and_lane(node)
        lowest_rows[parent, lane] = smallest(under)
        for axis in range(3):
            low[parent, axis, lane], high[parent, axis, lane] = smallest(lows[axis]), largest(highs[axis])


@helper
def parent_and_lane(node: int) -> tuple[int, int]:
    return (node - 1) // WIDTH, (node - 1) % WIDTH


@helper
def squared_distance(first: Lanes, second: Lanes) -> Lanes:
    x, y, z = first[0] - second[0], first[1] - second[1], first[2] - second[2]
    return x * x + y * y + z * z


@helper
def squared_gap(low: Lanes, high: Lanes, other_low: Lanes, other_high: Lanes) -> Lanes:
    """Return the squared distance between boxes. Even as rounded, no two points in them are any nearer."""
    x = maximum(low[0] - other_high[0], other_low[0] - high[0])
    y = maximum(low[1] - other_high[1], other_low[1] - high[1])
    z = maximum(low[2] - other_high[2], other_low[2] - high[2])
    x, y, z = maximum(x, 0), maximum(y, 0), maximum(z, 0)
    return x * x + y * y + z * z
