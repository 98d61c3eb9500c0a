"""Even points in the cells of a grid that may hold surface, and on the boundary of a solid.

A cell has two logits: that it holds surface which the scan lacks, and that it is solid.
"""

import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner.geometry.grid import Grid, cell_corners, cell_numbers, dilated
from sumi_refiner.ops.fusion import fused, row_numbers

LIKELY = 0.3  # Cells with this chance of missing surface, or more, all start as many points.
START_FEATURES = 12
# Steps of this sequence (Roberts, 2018), in 65,536ths of a cell, keep successive points far apart.
_STEPS = 53685, 43977, 36025


def starts(grid: Grid, logits: Tensor, swelling: Tensor, scanned: Tensor, count: int) -> tuple[Tensor, ...]:
    """Spread `count` points by (B, S, S, S, 2) `logits`.

    Args:
        swelling: (B,), added to the logits of being solid.
        scanned: (B, S, S, S), above 0 where the scan has points. It closes the solid there already.

    Returns:
        The points (B, count, 3), their places in cells, which of them (B, count) are on the solid's
        boundary, and features (B, count, START_FEATURES) of their cells.
    """
    table = logits.flatten(1, 3)
    weights, crossed = _weights(dilated(scanned).flatten(1), table, swelling, side=grid.side)
    totals = weights.cumsum(dim=1)
    shares = torch.linspace(0.5 / count, 1 - 0.5 / count, count, dtype=table.dtype, device=table.device)
    cells = torch.searchsorted(totals, shares * totals[:, -1:])
    return _placed(cells, table, crossed, swelling, grid.centre, grid.cell, side=grid.side)


def _around(cells: Tensor, table: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """The logits (B, N, 2) of (B, N) cells, and their slopes (B, N, 3, 2)."""
    corners, steps = cell_corners(cells, side), torch.eye(3, dtype=cells.dtype, device=cells.device)

    def beside(step: Tensor) -> Tensor:
        return ops.gather_rows(table, cell_numbers((corners + step).clamp(0, side - 1), side))

    slopes = torch.stack([beside(step) - beside(-step) for step in steps], dim=2) / 2
    return ops.gather_rows(table, cells), slopes


@fused("bn, bm., b -> bn, bn.")
def _weights(scanned: Tensor, table: Tensor, swelling: Tensor, *, side: int) -> tuple[Tensor, Tensor]:
    """Each cell's share of the points, and 1 if the solid's boundary crosses it."""
    logits, slopes = _around(row_numbers(scanned, 1).expand_as(scanned), table, side)
    solid = logits[..., 1] + swelling[:, None]
    crossed = ((solid.abs() < 0.5 * slopes[..., 1].abs().sum(dim=2)) & (scanned == 0)).to(table.dtype)
    likely = (logits[..., 0].sigmoid() / LIKELY).clamp(max=1) ** 3
    return torch.maximum(likely, crossed) + 1e-6, crossed[..., None]


@fused("bn, bm., bm., b, b.., b.. -> bn., bn., bn, bn.")
def _placed(
    cells: Tensor,
    table: Tensor,
    crossed: Tensor,
    swelling: Tensor,
    centre: Tensor,
    cell: Tensor,
    *,
    side: int,
) -> tuple[Tensor, ...]:
    cells = cells.clamp(max=side**3 - 1)  # Weights that are not finite find no cell.
    logits, slopes = _around(cells, table, side)
    missing, solid = logits[..., :1], logits[..., 1:] + swelling[:, None, None]
    closing, slope = ops.gather_rows(crossed, cells), slopes[..., 1]
    within = torch.stack([row_numbers(cells, 1) * step % 2**16 for step in _STEPS], dim=1)
    within = within.to(table.dtype) / 2**16 - 0.5
    above = solid + (slope * within).sum(dim=2, keepdim=True)
    within = within - closing * above * slope / (slope.square().sum(dim=2, keepdim=True) + 1e-6)
    places = cell_corners(cells, side) + 0.5 + within
    known = [missing / 2, (solid / 4).tanh(), closing, slopes[..., 0] / 2, slope / 3, 2 * within]
    return (places - side / 2) * cell + centre, places, closing[..., 0] > 0, torch.cat(known, dim=2)
