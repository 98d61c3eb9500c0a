"""A box cut into as many cells along each axis, so that a thin object gets thin cells."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Grid(NamedTuple):
    """`side` cubed cells of size `cell` (B, 1, 3) about `centre` (B, 1, 3), numbered by x, then y, then z."""

    centre: Tensor
    cell: Tensor
    side: int

    def enter(self, points: Tensor) -> Tensor:
        """(B, N, 3) points in cells from the lowest corner."""
        return (points - self.centre) / self.cell + self.side / 2

    def leave(self, places: Tensor) -> Tensor:
        """Undo `enter`."""
        return (places - self.side / 2) * self.cell + self.centre

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each of (B, N, 3) points' cell (B, N), and (B, N, 4): 1 and its place there, or zeros if outside."""
        places = self.enter(points)
        corners = places.floor().clamp(0, self.side - 1)
        within = 2 * (places - corners) - 1
        inside = (within.abs() <= 1).all(dim=2, keepdim=True)
        return cell_numbers(corners, self.side), functional.pad(within, (1, 0), value=1) * inside

    def sums(self, cells: Tensor, values: Tensor) -> Tensor:
        """(B, side, side, side, C), the sum of the (B, N, C) `values` that lie in each cell."""
        empty = values.new_zeros(len(values), self.side**3, values.shape[2])
        return empty.scatter_add(1, cells[..., None].expand_as(values), values).unflatten(1, (self.side,) * 3)

    def solid(self, points: Tensor) -> Tensor:
        """(B, side, side, side), the cells that dense (B, N, 3) surface points hide from above and all around.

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


def cell_numbers(corners: Tensor, side: int) -> Tensor:
    """The (..., N) numbers of the cells with these (..., N, 3) whole lowest corners."""
    x, y, z = corners.unbind(dim=-1)
    return ((x * side + y) * side + z).long()


def interpolated(volume: Tensor, places: Tensor) -> Tensor:
    """(B, N, C) trilinear values of a (B, S, S, S, C) volume at (B, N, 3) places, in its cells."""
    side = volume.shape[1]
    steps = torch.arange(8, device=places.device)[:, None] >> torch.arange(3, device=places.device) & 1
    places = (places - 0.5).clamp(0, side - 1.001)[:, :, None]
    corners = places.floor() + steps
    weights = (1 - (places - corners).abs()).prod(dim=3)
    rows = (
        cell_numbers(corners, side) + side**3 * torch.arange(len(volume), device=places.device)[:, None, None]
    )
    # On the CPU this is several times faster than `grid_sample`.
    found = functional.embedding_bag(
        rows.flatten(0, 1),
        volume.flatten(0, 3).to(weights.dtype),
        per_sample_weights=weights.flatten(0, 1),
        mode="sum",
    )
    return found.unflatten(0, places.shape[:2])


def dilated(marked: Tensor) -> Tensor:
    """The cells of a (B, S, S, S) mask, and those that touch them."""
    for axis in (1, 2, 3):
        marked = marked | marked.roll(1, axis) | marked.roll(-1, axis)
    return marked
