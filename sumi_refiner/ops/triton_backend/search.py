"""Exact k nearest neighbours. A program is one warp, with a query in each thread.

Queries lie along the last axis of every block, so that reducing over points or neighbours stays within a
thread. Each query keeps its neighbours in unordered slots, beside the rank of each.
"""

import triton
import triton.language as tl

from sumi_refiner.ops.triton_backend.common import (
    INFINITY,
    NO_ROW,
    cloud_length,
    load_points,
    load_rows,
    span,
    squared_norm,
)

QUERIES = tl.constexpr(32)
STEP = tl.constexpr(32)  # Points compared at a time.


@triton.jit(do_not_specialize=["query_size", "size", "k", "tile_size"])
def search(
    queries: tl.tensor,
    query_lengths: tl.tensor,
    query_order: tl.tensor,
    points: tl.tensor,
    lengths: tl.tensor,
    order: tl.tensor,
    boxes: tl.tensor,
    indices: tl.tensor,
    query_size: tl.tensor,
    size: tl.tensor,
    k: tl.tensor,
    tile_size: tl.tensor,
    SLOTS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Fill (B, query_size, k) `indices`, from the nearer tiles if there are `boxes`, else from all points."""
    packets = tl.cdiv(query_size, QUERIES)
    cloud = (tl.program_id(0) // packets).to(tl.int64)
    places = tl.program_id(0) % packets * QUERIES + tl.arange(0, QUERIES)
    query_rows = load_rows(query_order, cloud, query_size, places)
    query_length = cloud_length(query_lengths, cloud, query_size)
    x, y, z, usable = load_points(queries, cloud, query_size, query_length, query_rows)
    length = cloud_length(lengths, cloud, size)

    # Nothing beats -1, so an unusable query wants no point and no tile.
    best = tl.zeros((SLOTS, QUERIES), x.dtype) + tl.where(usable, INFINITY, -1.0)[None, :]
    best_rows = tl.full((SLOTS, QUERIES), NO_ROW, tl.int32)
    ranks = tl.zeros((SLOTS, QUERIES), tl.int32) + tl.arange(0, SLOTS)[:, None]

    if boxes is None:
        best, best_rows, ranks = _visit(
            x, y, z, points, order, cloud, size, length, 0, length, best, best_rows, ranks, k
        )
    else:
        tile_count = tl.cdiv(size, tile_size)
        cloud_boxes = boxes + cloud * tile_count * 6
        tiles = tl.arange(0, TILES)
        each_box = cloud_boxes + tl.minimum(tiles, tile_count - 1) * 6
        low_x, high_x = span(x, usable)
        low_y, high_y = span(y, usable)
        low_z, high_z = span(z, usable)
        # No query is nearer to a tile than its bound.
        bounds = _squared_gap(each_box, low_x, high_x, low_y, high_y, low_z, high_z)
        waiting = (tiles < tile_count) & (bounds <= tl.max(best))
        while _any(waiting):
            least = tl.min(tl.where(waiting, bounds, INFINITY))
            tile = tl.min(tl.where(waiting & (bounds == least), tiles, TILES))
            limit, _ = _last(best, best_rows, ranks, k)
            if _any(_squared_gap(cloud_boxes + tile * 6, x, x, y, y, z, z) <= limit):
                start = tile * tile_size
                end = tl.minimum(start + tile_size, size)
                best, best_rows, ranks = _visit(
                    x, y, z, points, order, cloud, size, length, start, end, best, best_rows, ranks, k
                )
                limit, _ = _last(best, best_rows, ranks, k)
            waiting = waiting & (tiles != tile) & (bounds <= tl.max(limit))

    found = (best_rows != NO_ROW) & (ranks < k)
    last_rank = tl.sum(found.to(tl.int32), 0) - 1
    filler = tl.sum(tl.where(ranks == last_rank[None, :], best_rows, 0), 0)
    tl.store(
        indices + ((cloud * query_size + query_rows) * k)[None, :] + ranks,
        tl.where(found, best_rows, filler[None, :]),
        mask=(query_rows != NO_ROW)[None, :] & (ranks < k),
    )


@triton.jit
def _visit(
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    points: tl.tensor,
    order: tl.tensor,
    cloud: tl.tensor,
    size: tl.tensor,
    length: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    best: tl.tensor,
    best_rows: tl.tensor,
    ranks: tl.tensor,
    k: tl.tensor,
) -> tuple:
    """Offer the queries the points from `start` to `end` of `order`."""
    for first in range(start, end, STEP):
        rows = load_rows(order, cloud, size, first + tl.arange(0, STEP))
        point_x, point_y, point_z, usable = load_points(points, cloud, size, length, rows)
        point_x = tl.where(usable, point_x, INFINITY)
        point_y, point_z = tl.where(usable, point_y, 0), tl.where(usable, point_z, 0)
        distances = squared_norm(
            x[None, :] - point_x[:, None], y[None, :] - point_y[:, None], z[None, :] - point_z[:, None]
        )
        offered = tl.broadcast_to(tl.where(usable, rows, NO_ROW)[:, None], (STEP, QUERIES))
        nearest, row = _nearest(distances, offered)
        if best.shape[0] == 1:
            wanted = _beats(nearest[None, :], row[None, :], best, best_rows)
            best, best_rows = (
                tl.where(wanted, nearest[None, :], best),
                tl.where(wanted, row[None, :], best_rows),
            )
        else:
            limit, limit_row = _last(best, best_rows, ranks, k)
            while _any(_beats(nearest, row, limit, limit_row)):
                # Whatever the point beats moves one rank back, and it takes the slot that drops out.
                beaten = _beats(nearest[None, :], row[None, :], best, best_rows) & (ranks < k)
                freed = beaten & (ranks == k - 1)
                rank = k - tl.sum(beaten.to(tl.int32), 0)
                ranks = tl.where(freed, rank[None, :], ranks + beaten.to(tl.int32))
                best, best_rows = (
                    tl.where(freed, nearest[None, :], best),
                    tl.where(freed, row[None, :], best_rows),
                )

                taken = offered == row[None, :]
                distances, offered = tl.where(taken, INFINITY, distances), tl.where(taken, NO_ROW, offered)
                nearest, row = _nearest(distances, offered)
                limit, limit_row = _last(best, best_rows, ranks, k)
    return best, best_rows, ranks


@triton.jit
def _nearest(distances: tl.tensor, rows: tl.tensor) -> tuple:
    nearest = tl.min(distances, 0)
    return nearest, tl.min(tl.where(distances == nearest[None, :], rows, NO_ROW), 0)


@triton.jit
def _last(best: tl.tensor, best_rows: tl.tensor, ranks: tl.tensor, k: tl.tensor) -> tuple:
    """Return each query's k-th best squared distance and row: what a point has to beat."""
    return tl.sum(tl.where(ranks == k - 1, best, 0), 0), tl.sum(tl.where(ranks == k - 1, best_rows, 0), 0)


@triton.jit
def _beats(
    distances: tl.tensor, rows: tl.tensor, other_distances: tl.tensor, other_rows: tl.tensor
) -> tl.tensor:
    return (distances < other_distances) | ((distances == other_distances) & (rows < other_rows))


@triton.jit
def _any(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def _squared_gap(
    box: tl.tensor,
    low_x: tl.tensor,
    high_x: tl.tensor,
    low_y: tl.tensor,
    high_y: tl.tensor,
    low_z: tl.tensor,
    high_z: tl.tensor,
) -> tl.tensor:
    """Return the squared distance between boxes. Even as rounded, no two points in them are any nearer."""
    return squared_norm(_gap(box, low_x, high_x), _gap(box + 2, low_y, high_y), _gap(box + 4, low_z, high_z))


@triton.jit
def _gap(interval: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.maximum(tl.load(interval) - high, low - tl.load(interval + 1)), 0)
