"""An auction whose bids are found in a tree of boxes that carries the prices.

A bidder at x wants the good y with the lowest |x - y| + price. Where points travel far, prices fall along the
way as fast as distances grow, so a box's lowest price would rule out nothing. Each box has a plane under its
prices instead: price >= floor + slope . y. Prices only rise, so a floor that is out of date still holds.
"""

import numpy as np
import torch
from torch import Tensor

from sumi_refiner.ops.numba_backend.compiling import helper, kernel
from sumi_refiner.ops.numba_backend.curve import curve_order
from sumi_refiner.ops.numba_backend.lanes import (
    WIDTH,
    Lanes,
    as_bits,
    first_lane,
    load,
    load_one_point,
    load_points,
    maximum,
    minimum,
    root,
    smallest,
    spread,
    store,
    where,
)
from sumi_refiner.ops.numba_backend.tree import NO_ROW, build_tree, parent_and_lane, squared_distance

_INFINITY = np.float32(np.inf)
_LEVELS = 8  # A search keeps at most 16 nodes of each level waiting, and no tree is deeper.
_REFRESHES = 8  # Of the floors, in as many bids as there are bidders.

# The tree's points, low and high, then each good's price and each box's slope and floor.
_Market = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class TreeAuction:
    """See `ops.matching.Auction`. Bidders and goods are kept in the order of the Hilbert curve."""

    def __init__(self, bidders: Tensor, goods: Tensor) -> None:
        order, tree = curve_order(bidders.numpy()), build_tree(goods.numpy())
        self._bidders, self._places = bidders.numpy()[order], np.argsort(order)
        self._rows = tree.rows.ravel().astype(np.int64)
        self._prices = np.where(self._rows == NO_ROW, _INFINITY, np.float32(0))
        slopes, floors = np.zeros_like(tree.low), np.empty(tree.lowest_rows.shape, np.float32)
        self._market = (tree.points, tree.low, tree.high, self._prices, slopes, floors)
        self._held = np.arange(len(order), dtype=np.int32)

    def sell(self, step: float) -> Tensor:
        self._prices -= self._prices.min()
        _sell(self._bidders, self._held, self._market, np.float32(step))
        return torch.from_numpy(self._rows[self._held[self._places]])

    def lower_bound(self) -> float:
        prices = self._prices[: len(self._held)].mean(dtype=np.float64)
        return float(_mean_best_offer(self._bidders, self._held, self._market) - prices)


@kernel
def _sell(bidders: np.ndarray, held: np.ndarray, market: _Market, step: np.float32) -> None:
    """Take bids in turn until every good is sold. `held` has each bidder's last good, and gets the new."""
    count, prices = len(bidders), market[3]
    nodes, bounds = _scratch()
    owners, queue = np.empty(count, np.int32), np.empty(count, np.int32)
    for bidder in range(count):
        owners[bidder], queue[bidder] = -1, bidder
    unsold, head, tail, until_refresh = count, 0, 0, 0
    while unsold:
        if until_refresh == 0:
            _refresh_floors(market)
            until_refresh = count // _REFRESHES + 1
        until_refresh -= 1
        bidder = queue[head]
        head = head + 1 if head + 1 < count else 0
        # Looking further for the second best costs more than the larger bid saves.
        good, best, second = _best_offers(
            bidders[bidder], held[bidder], step / np.float32(2), market, nodes, bounds
        )
        prices[good] += second - best + step
        outbid, owners[good], held[bidder] = owners[good], bidder, good
        if outbid < 0:
            unsold -= 1
        else:
            queue[tail] = outbid
            tail = tail + 1 if tail + 1 < count else 0
    _fit_slopes(bidders, held, market)


@kernel
def _mean_best_offer(bidders: np.ndarray, held: np.ndarray, market: _Market) -> float:
    nodes, bounds = _scratch()
    _refresh_floors(market)
    total = np.float64(0)
    for bidder in range(len(bidders)):
        total += _best_offers(bidders[bidder], held[bidder], np.float32(0), market, nodes, bounds)[1]
    return total / len(bidders)


@helper
def _scratch() -> tuple[np.ndarray, np.ndarray]:
    """A stack of nodes and one of their bounds, each with a last block through which lanes are read."""
    return np.empty((_LEVELS + 1) * WIDTH, np.int32), np.empty((_LEVELS + 1) * WIDTH, np.float32)


@helper
def _best_offers(
    bidder: np.ndarray, hint: int, margin: np.float32, market: _Market, nodes: np.ndarray, bounds: np.ndarray
) -> tuple[int, np.float32, np.float32]:
    """Return the best good, its offer, and the lesser of the second best offer and that plus `margin`."""
    points, low, high, prices, slopes, floors = market
    at = spread(bidder[0]), spread(bidder[1]), spread(bidder[2])
    start = np.int64(hint) // WIDTH
    # Each lane keeps its two best offers, and the leaf of the better.
    firsts = root(squared_distance(at, load_points(points, start))) + load(prices, start)
    seconds, leaves = spread(_INFINITY), spread(np.int32(start))
    best, limit, winner = _best_two(firsts, seconds, margin)

    nodes[0], bounds[0], waiting = 0, -_INFINITY, 1
    while waiting:
        waiting -= 1
        if bounds[waiting] >= limit:
            continue
        node = np.int64(nodes[waiting])
        least = _least_offer(at, load_points(low, node), load_points(high, node), load_points(slopes, node))
        least = least + load(floors, node)
        promising, first_child = as_bits(least < limit), node * WIDTH + 1
        if first_child < len(low):
            store(bounds, _LEVELS, least)
            while promising:
                lane = first_lane(promising)
                promising &= promising - 1
                nodes[waiting], bounds[waiting] = first_child + lane, bounds[_LEVELS * WIDTH + lane]
                waiting += 1
        elif promising:
            while promising:
                leaf = first_child + first_lane(promising) - len(low)
                promising &= promising - 1
                if leaf != start:
                    offers = root(squared_distance(at, load_points(points, leaf))) + load(prices, leaf)
                    seconds = minimum(seconds, maximum(firsts, offers))
                    leaves = where(offers < firsts, spread(np.int32(leaf)), leaves)
                    firsts = minimum(firsts, offers)
            best, limit, winner = _best_two(firsts, seconds, margin)
    store(nodes, _LEVELS, leaves)
    return nodes[_LEVELS * WIDTH + winner] * WIDTH + winner, best, limit


@helper
def _best_two(firsts: Lanes, seconds: Lanes, margin: np.float32) -> tuple[np.float32, np.float32, int]:
    best = smallest(firsts)
    winners = as_bits(firsts == best)
    second = best if winners & (winners - 1) else smallest(where(firsts == best, seconds, firsts))
    return best, min(second, best + margin), first_lane(winners)


@helper
def _least_offer(at: Lanes, low: Lanes, high: Lanes, slope: Lanes) -> Lanes:
    """Bound |y - at| + slope . y over each box, by |y - at| >= u . (y - at) for the u that points at it."""
    x = minimum(maximum(at[0], low[0]), high[0]) - at[0]
    y = minimum(maximum(at[1], low[1]), high[1]) - at[1]
    z = minimum(maximum(at[2], low[2]), high[2]) - at[2]
    scale = spread(np.float32(1)) / maximum(root(x * x + y * y + z * z), 1e-12)
    towards = x * scale, y * scale, z * scale
    x, y, z = towards[0] + slope[0], towards[1] + slope[1], towards[2] + slope[2]
    corner = minimum(x * low[0], x * high[0]) + minimum(y * low[1], y * high[1])
    return corner + minimum(z * low[2], z * high[2]) - _dot(towards, at)


@helper
def _dot(first: Lanes, second: Lanes) -> Lanes:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


@kernel
def _refresh_floors(market: _Market) -> None:
    points, _, _, prices, slopes, floors = market
    for node in range(len(floors)):
        store(floors, node, spread(_INFINITY))
    for leaf in range(len(points)):
        node = leaf + len(floors)
        while node:
            node, lane = parent_and_lane(node)
            heights = load(prices, leaf) - _dot(load_points(points, leaf), load_one_point(slopes, node, lane))
            floors[node, lane] = min(floors[node, lane], smallest(heights))


@helper
def _fit_slopes(bidders: np.ndarray, held: np.ndarray, market: _Market) -> None:
    """At a good, prices rise at rate 1 towards its owner. A box's slope is the mean of those directions."""
    points, _, _, _, slopes, floors = market
    counts = np.zeros(floors.shape, np.float32)
    for bidder in range(len(bidders)):
        leaf, place = held[bidder] // WIDTH, held[bidder] % WIDTH
        x = bidders[bidder, 0] - points[leaf, 0, place]
        y = bidders[bidder, 1] - points[leaf, 1, place]
        z = bidders[bidder, 2] - points[leaf, 2, place]
        length = max(np.sqrt(x * x + y * y + z * z), 1e-12)
        node = leaf + len(floors)
        while node:
            node, lane = parent_and_lane(node)
            counts[node, lane] += 1
            for axis, offset in enumerate((x, y, z)):
                slopes[node, axis, lane] += (offset / length - slopes[node, axis, lane]) / counts[node, lane]
