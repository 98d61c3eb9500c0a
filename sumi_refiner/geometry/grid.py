"""A box cut into as many cells along each axis, so that a thin object gets thin cells."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sumi_refiner.ops.fusion import fused, row_numbers


class Grid(NamedTuple):
    """`side` cubed cells of size `cell` (B, 1, 3) about `centre` (B, 1, 3), numbered by x, then y, then z."""

    centre: Tensor
    cell: Tensor
    side: int

    def enter(self, points: Tensor) -> Tensor:
        """(B, N, 3) points in cells from the lowest corner."""
        return (points - self.centre) / self.cell + self.side / 2

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each of (B, N, 3) points' cell (B, N), and (B, N, 4): 1 and its place there, or zeros outside."""
        return _located(points, self.centre, self.cell, side=self.side)

    def sums(self, cells: Tensor, values: Tensor) -> Tensor:
        """(B, side, side, side, C), the sum of the (B, N, C) `values` that lie in each cell."""
        empty = values.new_zeros(len(values), self.side**3, values.shape[2])
        # Each is the way of adding that gives its device the same sum every time.
        if values.is_cpu:
            sums = empty.scatter_add_(1, cells[..., None].expand_as(values), values)
        else:
            clouds = torch.arange(len(values), device=values.device)[:, None]
            sums = empty.index_put_((clouds, cells), values, accumulate=True)
        return sums.unflatten(1, (self.side,) * 3)

    def solid(self, points: Tensor) -> Tensor:
        """(B, S, S, S), the cells that dense (B, N, 3) surface points hide from above and all around.

        Meshes are rarely watertight and often have no underside, so neither is asked for.
        """
        places = self.enter(points)
        middles = torch.arange(self.side, device=points.device) + 0.5
        corners, hidden = places.floor().clamp(0, self.side - 1).long(), []
        for axis, (row, column) in enumerate(((1, 2), (0, 2), (0, 1))):
            pixels = (corners[..., row] * self.side + corners[..., column])[:, None].expand(-1, 2, -1)
            depths = torch.stack([places[..., axis], -places[..., axis]], dim=1)
            ends = depths.new_full((len(points), 2, self.side**2), -2 * self.side)
            ends = ends.scatter_reduce(2, pixels, depths, "amax").unflatten(2, (self.side, self.side))
            # A closing mends the pixels that no point fell in.
            ends = -functional.max_pool2d(-functional.max_pool2d(ends, 2, 1, 1), 2, 1)
            high, low = ends[:, 0, None], -ends[:, 1, None]
            if axis == 1:
                low = low.amin(dim=(2, 3), keepdim=True)
            along = middles[:, None, None]
            hidden.append(((along > low) & (along < high)).movedim(1, 1 + axis))
        return hidden[0] & hidden[1] & hidden[2]


@fused("bn., b.., b.. -> bn, bn.")
def _located(points: Tensor, centre: Tensor, cell: Tensor, *, side: int) -> tuple[Tensor, Tensor]:
    places = Grid(centre, cell, side).enter(points)
    corners = places.clamp(0, side - 1).long()
    within = 2 * (places - corners) - 1
    inside = within.abs().amax(dim=2, keepdim=True) <= 1
    return cell_numbers(corners, side), torch.cat([torch.ones_like(within[..., :1]), within], dim=2) * inside


def cell_numbers(corners: Tensor, side: int) -> Tensor:
    """The (..., N) numbers of the cells with these (..., N, 3) lowest corners."""
    x, y, z = corners.unbind(dim=-1)
    return (x * side + y) * side + z


def cell_corners(numbers: Tensor, side: int) -> Tensor:
    """Undo `cell_numbers`."""
    return torch.stack([numbers // side**2, numbers // side % side, numbers % side], dim=-1)


def interpolated(volume: Tensor, places: Tensor) -> Tensor:
    """(B, N, C) trilinear values of a (B, S, S, S, C) volume at (B, N, 3) places, in its cells."""
    rows, weights = _trilinear(places, side=volume.shape[1])
    found = functional.embedding_bag(
        rows.flatten(0, 1),
        volume.flatten(0, 3).to(weights.dtype),
        per_sample_weights=weights.flatten(0, 1),
        mode="sum",
    )
    return found.unflatten(0, places.shape[:2])


@fused("bn. -> bn., bn.")
def _trilinear(places: Tensor, *, side: int) -> tuple[Tensor, Tensor]:
    """The eight cells around each place, numbered through the whole batch, and their weights."""
    places = (places - 0.5).clamp(0, side - 1.001)[:, :, None]
    corners = places.long() + cell_corners(torch.arange(8, device=places.device), 2)
    x, y, z = (1 - (places - corners).abs()).unbind(dim=3)
    return cell_numbers(corners, side) + side**3 * row_numbers(places, 0, "b")[:, None, None], x * y * z


def dilated(volume: Tensor) -> Tensor:
    """For each cell of (B, S, S, S), the greatest value of it and of those that touch it."""
    planes = functional.max_pool2d(volume.movedim(3, 1), 3, 1, 1).movedim(1, 3)
    return functional.max_pool1d(planes.flatten(1, 2), 3, 1, 1).view_as(volume)
