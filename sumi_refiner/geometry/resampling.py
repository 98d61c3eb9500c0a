"""Systematic resampling that leaves as many rows as it can where they are."""

from typing import NamedTuple

import torch
from torch import Tensor

from sumi_refiner.ops.fusion import fused, row_count, row_numbers

_LARGEST = 2**19  # Weights are summed as integers, which neither padding nor the device can round otherwise.


class Draw(NamedTuple):
    """For each of N rows, (B, N): its candidate, and whether it is that candidate's first copy."""

    source: Tensor
    first: Tensor


def resample(weights: Tensor, free: Tensor) -> Draw:
    """Fill the `free` (B, N) rows with candidates, in proportion to their `weights` (B, C).

    The first N candidates are the rows themselves. One that is drawn stays in its row, and so does one that
    is not free. Candidates that are adjacent share their rounding, so they should be near each other.
    """
    running = _whole(weights, weights.amax(dim=1)).cumsum(dim=1)
    drawn = _drawn_so_far(running, running[:, -1], free.sum(dim=1))
    kinds = _staying_and_vacant(drawn, free)
    stayed, turns = kinds.cumsum(dim=2).unbind(dim=1)
    handed_out = _handed_out(drawn, stayed)
    source = torch.searchsorted(handed_out, turns.contiguous())
    return Draw(*_placed(source, turns, kinds[:, 1], drawn, handed_out))


@fused("bn, b -> bn")
def _whole(weights: Tensor, largest: Tensor) -> Tensor:
    return (weights * (_LARGEST / largest[:, None])).nan_to_num(0, 0, 0).long()


@fused("bn, b, b -> bn")
def _drawn_so_far(running: Tensor, total: Tensor, wanted: Tensor) -> Tensor:
    """(B, C): the copies of each candidate and all before it, from the `running` sum of their weights."""
    total = total[:, None].clamp(min=1)
    return (running * wanted[:, None] + total // 2) // total


def _copies(drawn: Tensor, candidates: Tensor) -> Tensor:
    before = drawn.gather(1, (candidates - 1).clamp(min=0)).where(candidates > 0, 0)
    return drawn.gather(1, candidates) - before


@fused("bm, bn -> b.n")
def _staying_and_vacant(drawn: Tensor, free: Tensor) -> Tensor:
    stays = _copies(drawn, row_numbers(free, 1).expand_as(free)) > 0
    return torch.stack([stays, free & ~stays], dim=1).long()


@fused("bn, bm -> bn")
def _handed_out(drawn: Tensor, stayed: Tensor) -> Tensor:
    """(B, C): the copies so far that need a vacant row."""
    return drawn - stayed.gather(
        1, row_numbers(drawn, 1).clamp(max=row_count(stayed, 1) - 1).expand_as(drawn)
    )


@fused("bn, bn, bn, bm, bm -> bn, bn")
def _placed(
    source: Tensor, turns: Tensor, vacant: Tensor, drawn: Tensor, handed_out: Tensor
) -> tuple[Tensor, Tensor]:
    source = source.clamp(max=row_count(drawn, 1) - 1)
    first = turns - 1 == handed_out.gather(1, source) - _copies(drawn, source)
    return source.where(vacant > 0, row_numbers(source, 1)), first | (vacant == 0)
