"""Exact k nearest neighbours. The 16 queries of a leaf walk the other cloud's tree together, one a lane."""

import numpy as np

from sumi_refiner.ops.numba_backend.compiling import helper, kernel
from sumi_refiner.ops.numba_backend.lanes import (
    WIDTH,
    Lanes,
    as_bits,
    count_lanes,
    first_lane,
    largest,
    load,
    load_one,
    load_one_point,
    load_points,
    minimum,
    smallest,
    spread,
    store,
    where,
)
from sumi_refiner.ops.numba_backend.tree import NO_ROW, Tree, parent_and_lane, squared_distance, squared_gap

STACK_SIZE = 8 * WIDTH  # A tree of int32 rows has at most 7 levels, each of which leaves 15 nodes waiting.


def search(queries: Tree, tree: Tree, indices: np.ndarray, part: int = 0, parts: int = 1) -> None:
    """Write the neighbours of the queries in one of `parts` shares into their rows of (N, k) `indices`."""
    share = slice(len(queries.rows) * part // parts, len(queries.rows) * (part + 1) // parts)
    k = indices.shape[1]
    _search(
        queries.points[share],
        queries.rows[share],
        *tree,
        indices,
        np.empty((k, WIDTH), tree.points.dtype),
        np.empty((k, WIDTH), np.int32),
        np.empty((WIDTH, WIDTH), tree.points.dtype),
        np.empty(STACK_SIZE, np.int64),
    )


@kernel
def _search(
    query_points: np.ndarray,
    query_rows: np.ndarray,
    points: np.ndarray,
    rows: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    lowest_rows: np.ndarray,
    indices: np.ndarray,
    best: np.ndarray,
    best_rows: np.ndarray,
    scratch: np.ndarray,
    stack: np.ndarray,
) -> None:
    k, inner = len(best), len(low)
    for packet in range(len(query_points)):
        queries = x, y, z = load_points(query_points, packet)
        packet_low = spread(smallest(x)), spread(smallest(y)), spread(smallest(z))
        packet_high = spread(largest(x)), spread(largest(y)), spread(largest(z))
        middle = load_one_point(query_points, packet, WIDTH // 2)
        # The k-th best so far, as a squared distance and a row: what a point has to beat.
        limit, limit_rows = spread(best.dtype.type(np.inf)), spread(NO_ROW)
        for rank in range(k):
            store(best, rank, limit)
            store(best_rows, rank, limit_rows)

        node = waiting = 0
        while node >= 0:
            if node < inner:
                lows, highs = load_points(low, node), load_points(high, node)
                reachable = squared_gap(lows, highs, packet_low, packet_high) <= largest(limit)
                children = as_bits(reachable & (load(lowest_rows, node) < NO_ROW))
                waiting = _push(
                    node, children, squared_gap(lows, highs, middle, middle), scratch, stack, waiting
                )
            elif k == 1:
                limit, limit_rows = _keep_nearest(
                    queries, points, rows, node - inner, limit, limit_rows, scratch
                )
                store(best_rows, 0, limit_rows)
            else:
                for lane in range(WIDTH):
                    distances = squared_distance(queries, load_one_point(points, node - inner, lane))
                    row = load_one(rows, node - inner, lane)
                    if as_bits(_beats(distances, row, limit, limit_rows) & (row < NO_ROW)):
                        _insert(distances, row, best, best_rows)
                        limit, limit_rows = load(best, k - 1), load(best_rows, k - 1)

            node = -1
            while waiting:
                waiting -= 1
                parent, lane = parent_and_lane(stack[waiting])
                gaps = squared_gap(
                    load_one_point(low, parent, lane), load_one_point(high, parent, lane), queries, queries
                )
                if as_bits(_beats(gaps, load_one(lowest_rows, parent, lane), limit, limit_rows)):
                    node = stack[waiting]
                    break

        for lane in range(WIDTH):
            query = np.uint32(query_rows[packet, lane])
            if query != NO_ROW:
                found = 0
                for rank in range(k):
                    found = found if best_rows[rank, lane] == NO_ROW else best_rows[rank, lane]
                    indices[query, rank] = found


@helper
def _beats(distances: Lanes, rows: Lanes, other_distances: Lanes, other_rows: Lanes) -> Lanes:
    return (distances < other_distances) | ((distances == other_distances) & (rows < other_rows))


@helper
def _push(node: int, children: int, gaps: Lanes, scratch: np.ndarray, stack: np.ndarray, waiting: int) -> int:
    """Stack the `children` (a bit each) of `node` with the smallest gap on top, and return the new height."""
    store(scratch, 0, gaps)
    left = children
    while left:
        lane = first_lane(left)
        left &= left - 1
        gap = load_one(scratch, 0, lane)
        below = as_bits(gap < gaps) | (as_bits(gap == gaps) & -(2 << lane))
        stack[np.uint64(waiting + count_lanes(below & children))] = node * WIDTH + 1 + lane
    return waiting + count_lanes(children)


@helper
def _keep_nearest(
    queries: Lanes,
    points: np.ndarray,
    rows: np.ndarray,
    leaf: int,
    best: Lanes,
    best_rows: Lanes,
    scratch: np.ndarray,
) -> tuple[Lanes, Lanes]:
    """Improve each query's one neighbour from a leaf with no branch: distances first, then their rows."""
    nearest = best
    for lane in range(WIDTH):
        distances = squared_distance(queries, load_one_point(points, leaf, lane))
        store(scratch, lane, distances)
        nearest = minimum(distances, nearest)
    found = where(nearest == best, best_rows, spread(NO_ROW))
    for lane in range(WIDTH):
        found = where(load(scratch, lane) == nearest, minimum(found, load_one(rows, leaf, lane)), found)
    return nearest, found


@helper
def _insert(distances: Lanes, row: Lanes, best: np.ndarray, best_rows: np.ndarray) -> None:
    """Put a point into the sorted lists of the queries that want it: one step of an insertion sort."""
    rank = len(best) - 1
    here, here_rows = load(best, rank), load(best_rows, rank)
    moves = _beats(distances, row, here, here_rows)
    while rank:
        ahead, ahead_rows = load(best, rank - 1), load(best_rows, rank - 1)
        moves_on = _beats(distances, row, ahead, ahead_rows)
        store(best, rank, where(moves_on, ahead, where(moves, distances, here)))
        store(best_rows, rank, where(moves_on, ahead_rows, where(moves, row, here_rows)))
        rank, here, here_rows, moves = rank - 1, ahead, ahead_rows, moves_on
        if rank % 8 == 0 and not as_bits(moves):  # Asked rarely, since the branch is hard to predict.
            return
    store(best, 0, where(moves, distances, here))
    store(best_rows, 0, where(moves, row, here_rows))
