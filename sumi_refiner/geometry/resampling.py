"""Systematic resampling that leaves as many rows as it can where they are."""

from typing import NamedTuple

import torch
from torch import Tensor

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
    rows = torch.arange(free.shape[1], device=free.device).expand_as(free)
    running = (
        (weights * (_LARGEST / weights.amax(dim=1, keepdim=True))).nan_to_num(0, 0, 0).long().cumsum(dim=1)
    )
    total = running[:, -1:].clamp(min=1)
    drawn = (running * free.sum(dim=1, keepdim=True) + total // 2) // total
    copies = torch.diff(drawn, dim=1, prepend=torch.zeros_like(total))

    stays = copies[:, : free.shape[1]] > 0
    vacant = free & ~stays
    spare = torch.cat([copies[:, : free.shape[1]] - stays.long(), copies[:, free.shape[1] :]], dim=1)
    turn = vacant.cumsum(dim=1) - 1
    handed_out = spare.cumsum(dim=1)
    source = torch.searchsorted(handed_out, turn, right=True).clamp(max=weights.shape[1] - 1)
    first = turn == handed_out.gather(1, source) - copies.gather(1, source)
    return Draw(source.where(vacant, rows), first | ~vacant)
