"""Exact k nearest neighbours. The 16 queries of a leaf walk the other cloud's tree together, one a lane."""

import math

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
from sumi_refiner.ops.numba_backend.ranking import BLOCK, list_slots, load_key, store_key, take_in
from sumi_refiner.ops.numba_backend.tree import NO_ROW, Tree, parent_and_lane, squared_distance, squared_gap

STACK_SIZE = 8 * WIDTH  # A tree of int32 rows has at most 7 levels, each of which leaves 15 nodes waiting.
QUEUE_SIZE = 2 * WIDTH  # Candidates wait in a ring for a block to fill. It has room for a leaf more.


def search(queries: Tree, tree: Tree, indices: np.ndarray, part: int = 0, parts: int = 1) -> None:
    """Write the neighbours of the queries in one of `parts` shares into their rows of (N, k) `indices`."""
    share = slice(len(queries.rows) * part // parts, len(queries.rows) * (part + 1) // parts)
    k = indices.shape[1]
    _search(
        queries.points[share],
        queries.rows[share],
        *tree,
        indices,
        _aligned((list_slots(k) + QUEUE_SIZE, 2, WIDTH), tree.points.dtype),
        np.empty((k, WIDTH), np.int32),
        _aligned((WIDTH, WIDTH), tree.points.dtype),
        np.empty(STACK_SIZE, np.int64),
    )


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return zeros that start on a cache line: a vector that straddles two is slow to write."""
    size = math.prod(shape)
    spare = np.zeros(size + 64, dtype)
    return spare[-spare.ctypes.data % 64 // spare.itemsize :][:size].reshape(shape)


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
    keys: np.ndarray,
    best_rows: np.ndarray,
    scratch: np.ndarray,
    stack: np.ndarray,
) -> None:
    k, inner, slots = len(best_rows), len(low), len(keys) - QUEUE_SIZE
    infinite, no_rows = spread(keys.dtype.type(np.inf)), spread(NO_ROW)
    for slot in range(slots - k):
        store_key(keys, slot, spread(keys.dtype.type(0)), spread(np.int32(0)))
    for packet in range(len(query_points)):
        queries = x, y, z = load_points(query_points, packet)
        packet_low = spread(smallest(x)), spread(smallest(y)), spread(smallest(z))
        packet_high = spread(largest(x)), spread(largest(y)), spread(largest(z))
        middle = load_one_point(query_points, packet, WIDTH // 2)
        # The k-th best so far, as a squared distance and a row: what a point has to beat.
        limit, limit_rows = infinite, no_rows
        for slot in range(slots - k, slots):
            store_key(keys, slot, infinite, no_rows)

        node = waiting = queued = taken = 0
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
            else:
                for lane in range(WIDTH):
                    distances = squared_distance(queries, load_one_point(points, node - inner, lane))
                    store_key(
                        keys, slots + (queued & QUEUE_SIZE - 1), distances, load_one(rows, node - inner, lane)
                    )
                    queued += (as_bits(distances <= limit) != 0) & (
                        rows[np.uint64(node - inner), lane] != NO_ROW
                    )
                while queued - taken >= BLOCK:
                    take_in(keys, slots, slots + (taken & QUEUE_SIZE - 1))
                    taken += BLOCK
                limit, limit_rows = load_key(keys, slots - 1)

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

        if k == 1:
            store(best_rows, 0, where(limit_rows == NO_ROW, spread(np.int32(0)), limit_rows))
        else:
            if queued > taken:
                for place in range(queued, taken + BLOCK):
                    store_key(keys, slots + (place & QUEUE_SIZE - 1), infinite, no_rows)
                take_in(keys, slots, slots + (taken & QUEUE_SIZE - 1))
            found = spread(np.int32(0))
            for rank in range(k):
                ranked = load_key(keys, slots - k + rank)[1]
                found = where(ranked == NO_ROW, found, ranked)
                store(best_rows, rank, found)
        for lane in range(WIDTH):
            query = np.uint32(query_rows[packet, lane])
            if query != NO_ROW:
                for rank in range(k):
                    indices[query, rank] = best_rows[rank, lane]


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
