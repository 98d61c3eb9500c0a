"""Exact k nearest neighbours. The 16 queries of a leaf walk the other cloud's tree together, one a lane.

They go depth first, to the child whose middle is nearest to their own, and pass over every box that cannot
hold a better neighbour for any of them.
"""

import numpy as np

from sumi_refiner.ops.numba_backend.compiling import helper, inlined
from sumi_refiner.ops.numba_backend.lanes import (
    WIDTH,
    Lanes,
    as_bits,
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
    tag_with_lane,
    where,
)
from sumi_refiner.ops.numba_backend.ranking import BLOCK, clear, list_slots, load_key, store_key, take_in
from sumi_refiner.ops.numba_backend.tree import NO_ROW, Tree, parent_and_lane, squared_distance, squared_gap

MOST_LEVELS = 8  # Of inner nodes, in a tree of int32 rows.
QUEUE_SIZE = 2 * WIDTH  # Candidates wait in a ring until they fill a block. It has room for a leaf more.


def workspace_size(k: int) -> int:
    """Return how many numbers of the points' dtype `search` needs."""
    return WIDTH * (2 * MOST_LEVELS + WIDTH + 2 * k + 2 * (list_slots(k) + QUEUE_SIZE))


@inlined
def search(
    asking: Tree,
    packets: tuple[int, int],
    tree: Tree,
    reach: float,
    squares: np.ndarray,
    indices: np.ndarray,
    floats: np.ndarray,
    integers: np.ndarray,
) -> None:
    """Write the neighbours of a range of leaves into their rows of (N, k) `indices` and, if any, `squares`.

    `floats` and `integers` are (blocks, 16) views of one workspace, which starts on a cache line.
    For the children of each node on the way down, `gaps` holds the squared distances from the queries' box
    and `turns` the order of visiting, or NO_ROW for no visit. `keys` holds the lists and then the queue.
    """
    (points, rows, low, high, lowest_rows), k = tree, indices.shape[1]
    turns, found = integers, integers[MOST_LEVELS:]
    gaps = floats[MOST_LEVELS + k :]
    scratch, found_squares, keys = (
        gaps[MOST_LEVELS:],
        gaps[MOST_LEVELS + WIDTH :],
        gaps[MOST_LEVELS + WIDTH + k :],
    )
    inner, slots = len(low), list_slots(k)
    infinite, none = spread(keys.dtype.type(np.inf)), spread(NO_ROW)
    for packet in range(packets[0], packets[1]):
        queries = x, y, z = load_points(asking.points, packet)
        packet_low = spread(smallest(x)), spread(smallest(y)), spread(smallest(z))
        packet_high = spread(largest(x)), spread(largest(y)), spread(largest(z))
        middle = _doubled_middle(packet_low, packet_high)
        # What a point has to beat: each query's k-th best so far, as a squared distance and a row.
        limit = widest_limit = spread(reach * reach)
        limit_rows = none
        if k > 1:
            clear(keys, slots, k)

        node = level = queued = taken = 0
        entering = True
        while level >= 0:
            if entering:
                lows, highs = load_points(low, node), load_points(high, node)
                store(gaps, level, squared_gap(lows, highs, packet_low, packet_high))
                order = tag_with_lane(squared_distance(_doubled_middle(lows, highs), middle))
                store(turns, level, where(load(lowest_rows, node) < NO_ROW, order, none))
                entering = False
            waiting = where(load(gaps, level) <= widest_limit, load(turns, level), none)
            turn = smallest(waiting)
            if turn == NO_ROW:
                node, level = parent_and_lane(node)[0], level - 1
                continue
            store(turns, level, where(waiting == turn, none, waiting))

            lane = turn & WIDTH - 1
            if _out_of_reach(queries, limit, limit_rows, low, high, lowest_rows, node, lane):
                # The rest are mostly out of reach too, which is quicker to see of all at once than in turn.
                rest = as_bits(load(turns, level) < NO_ROW)
                while rest:
                    lane, rest = first_lane(rest), rest & rest - 1
                    beyond = _out_of_reach(queries, limit, limit_rows, low, high, lowest_rows, node, lane)
                    turns[np.uint64(level), np.uint64(lane)] |= NO_ROW * beyond
                continue
            child = node * WIDTH + 1 + lane
            if child < inner:
                node, level, entering = child, level + 1, True
                continue

            leaf = child - inner
            if k == 1:
                limit, limit_rows = _keep_nearest(queries, points, rows, leaf, limit, limit_rows, scratch)
            else:
                here = load_points(points, leaf)
                near = squared_gap(here, here, packet_low, packet_high) <= widest_limit
                rest = as_bits(near & (load(rows, leaf) < NO_ROW))
                while rest:
                    lane, rest = first_lane(rest), rest & rest - 1
                    squared = squared_distance(queries, load_one_point(points, leaf, lane))
                    # Always written, and overwritten unless a query wants it: no branch could predict that.
                    store_key(keys, _in_queue(slots, queued), squared, load_one(rows, leaf, lane))
                    queued += as_bits(squared <= limit) != 0
                while queued - taken >= BLOCK:
                    take_in(keys, slots, _in_queue(slots, taken))
                    taken += BLOCK
                limit, limit_rows = load_key(keys, slots - 1)
            widest_limit = spread(largest(limit))

        if queued > taken:
            for place in range(queued, taken + BLOCK):
                store_key(keys, _in_queue(slots, place), infinite, none)
            take_in(keys, slots, _in_queue(slots, taken))
        farthest, farthest_rows = infinite, spread(np.int32(0))
        for rank in range(k):
            squared, ranked = (limit, limit_rows) if k == 1 else load_key(keys, slots - k + rank)
            farthest = where(ranked == NO_ROW, farthest, squared)
            farthest_rows = where(ranked == NO_ROW, farthest_rows, ranked)
            store(found_squares, rank, farthest)
            store(found, rank, farthest_rows)
        for lane in range(WIDTH):
            query = np.uint32(asking.rows[packet, lane])
            if query != NO_ROW:
                for rank in range(k):
                    indices[query, rank] = found[rank, lane]
                for rank in range(k if len(squares) else 0):
                    squares[query, rank] = found_squares[rank, lane]


@helper
def _doubled_middle(low: Lanes, high: Lanes) -> Lanes:
    return low[0] + high[0], low[1] + high[1], low[2] + high[2]


@helper
def _out_of_reach(
    queries: Lanes,
    limit: Lanes,
    limit_rows: Lanes,
    low: np.ndarray,
    high: np.ndarray,
    lowest_rows: np.ndarray,
    node: int,
    lane: int,
) -> bool:
    """Say whether no point under one child of `node` can beat any query's limit."""
    gaps = squared_gap(load_one_point(low, node, lane), load_one_point(high, node, lane), queries, queries)
    return as_bits((gaps < limit) | ((gaps == limit) & (load_one(lowest_rows, node, lane) < limit_rows))) == 0


@helper
def _in_queue(slots: int, place: int) -> int:
    return slots + (place & QUEUE_SIZE - 1)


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
