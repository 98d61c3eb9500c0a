"""Exact farthest point sampling that revisits only the leaves which a new pick can come nearer to."""

import numpy as np

from sumi_refiner.ops.numba_backend.compiling import helper, kernel
from sumi_refiner.ops.numba_backend.lanes import (
    WIDTH,
    Lanes,
    as_bits,
    first_lane,
    largest,
    load,
    load_points,
    minimum,
    smallest,
    spread,
    store,
    where,
)
from sumi_refiner.ops.numba_backend.tree import (
    NO_ROW,
    build_tree,
    parent_and_lane,
    squared_distance,
    squared_gap,
)


def sample(cloud: np.ndarray, picks: np.ndarray) -> None:
    """Write the rows picked from the (N, 3) `cloud` into `picks`, which holds zeros."""
    tree = build_tree(cloud)
    if len(tree.rows):
        # For each child of each node, inner or leaf: the point under it that is farthest from every pick.
        rows = np.concatenate([tree.lowest_rows, tree.rows])
        gaps = np.zeros(rows.shape, cloud.dtype)
        gaps[rows != NO_ROW] = np.inf
        _sample(cloud, tree.points, tree.low, tree.high, gaps, rows, np.empty(len(rows), np.int64), picks)


@kernel
def _sample(
    cloud: np.ndarray,
    points: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    gaps: np.ndarray,
    rows: np.ndarray,
    queue: np.ndarray,
    picks: np.ndarray,
) -> None:
    inner = len(low)
    for step in range(1, len(picks)):
        row = picks[step - 1]
        pick = spread(cloud[row, 0]), spread(cloud[row, 1]), spread(cloud[row, 2])

        queue[0], visited, queued = 0, 0, 1
        while visited < queued and queue[visited] < inner:
            node = queue[visited]
            visited += 1
            reach = squared_gap(load_points(low, node), load_points(high, node), pick, pick)
            children = as_bits(reach < load(gaps, node))
            while children:
                queue[queued] = node * WIDTH + 1 + first_lane(children)
                queued += 1
                children &= children - 1

        for place in range(queued - 1, 0, -1):  # Children before their parents.
            node = queue[place]
            node_gaps = load(gaps, node)
            if node >= inner:
                node_gaps = minimum(squared_distance(load_points(points, node - inner), pick), node_gaps)
                store(gaps, node, node_gaps)
            parent, lane = parent_and_lane(node)
            gaps[parent, lane], rows[parent, lane] = _farthest(node_gaps, load(rows, node))

        gap, row = _farthest(load(gaps, 0), load(rows, 0))
        if gap == 0:
            return
        picks[step] = row


@helper
def _farthest(gaps: Lanes, rows: Lanes) -> tuple[float, int]:
    gap = largest(gaps)
    return gap, smallest(where(gaps == gap, rows, spread(NO_ROW)))
