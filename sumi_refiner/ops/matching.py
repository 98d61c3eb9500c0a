"""Matching two clouds one to one, with a total distance that is proved to be within 1% of the least.

This is Bertsekas's auction with epsilon scaling. The goods are sold again and again at ever smaller steps,
until the lower bound that the prices give is near enough to the cost of the matching.
"""

import functools
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from sumi_refiner.ops.clouds import Batch
from sumi_refiner.ops.team import run_jobs
from sumi_refiner.ops.torch_auction import DenseAuction

TOLERANCE = 0.01
# Shares of the clouds' extent. A smaller step than the last would be lost on a float32 price.
_FIRST_STEP, _LAST_STEP = 0.1, 1e-6


class Auction(Protocol):
    """(N, 3) float32 bidders and goods, and the goods' prices. An offer is a distance plus a price."""

    def sell(self, step: float) -> Tensor:
        """Return the (N,) good of each bidder, whose offer is within `step` of that bidder's best."""

    def lower_bound(self) -> float:
        """Return the mean best offer less the mean price: no matching has a lower mean distance."""


def match(first: Batch, second: Batch, backend: str | None) -> tuple[Tensor, Tensor]:
    """Return the (B, max(N, M)) rows of `first` and of `second` that are paired, and then zeros.

    The shorter cloud's rows are repeated evenly up to the length of the longer.
    """
    if backend not in (None, "numba", "torch"):
        raise ValueError(f"a matching's backend must be numba or torch, got {backend!r}")
    # An auction ends in long chains of single bids, which leave a GPU idle.
    device = first.points.device if backend == "torch" else torch.device("cpu")
    pairs = list(zip(_real(first, device), _real(second, device), strict=True))
    if backend == "torch":
        found = [_paired_rows(*pair, DenseAuction) for pair in pairs]
    else:
        from sumi_refiner.ops.numba_backend.auction import TreeAuction

        jobs = [functools.partial(_paired_rows, *pair, TreeAuction) for pair in pairs]
        found = run_jobs(jobs, torch.get_num_threads())
    shape = (len(pairs), max(first.points.shape[1], second.points.shape[1]))
    ours, theirs = (torch.zeros(shape, dtype=torch.int64, device=device) for _ in range(2))
    for cloud, (rows, partners) in enumerate(found):
        ours[cloud, : len(rows)], theirs[cloud, : len(rows)] = rows, partners
    return ours.to(first.points.device), theirs.to(first.points.device)


def _real(cloud: Batch, device: torch.device) -> list[Tensor]:
    points = cloud.points.to(device)
    if cloud.lengths is None:
        return list(points)
    return [rows[:length] for rows, length in zip(points, cloud.lengths.tolist(), strict=True)]


def _paired_rows(
    first: Tensor, second: Tensor, start: Callable[[Tensor, Tensor], Auction]
) -> tuple[Tensor, Tensor]:
    count = max(len(first), len(second)) if len(first) and len(second) else 0
    places = torch.arange(count, device=first.device)
    rows, partners = (places * len(cloud) // max(count, 1) for cloud in (first, second))
    if count < 2:
        return rows, partners
    both = torch.stack([first[rows], second[partners]])
    low, high = both.flatten(0, 1).aminmax(dim=0)
    both = ((both - (low + high) / 2) / (high - low).max()).float()
    if not both.isfinite().all():  # Or all points coincide. Either way, every matching costs the same.
        return rows, partners
    # A prediction has clumps and its target is even. Clumps are quicker to sell than to bid from.
    goods, bidders = both
    return rows, partners[_sold(start(bidders, goods), bidders, goods).argsort()]


def _sold(auction: Auction, bidders: Tensor, goods: Tensor) -> Tensor:
    step = _FIRST_STEP
    while True:
        held = auction.sell(step)
        cost = (bidders - goods[held]).norm(dim=1).mean().item()
        enough = 2 * TOLERANCE * cost  # The bound tends to lie less than half a step below the cost.
        if cost == 0 or step <= _LAST_STEP:
            return held
        if step <= 1.25 * enough and cost <= (1 + TOLERANCE) * auction.lower_bound():
            return held
        step = max(step / 4, min(enough, 0.7 * step), _LAST_STEP)
