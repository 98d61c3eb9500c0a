"""Layers that read the geometry around each point. Lengths are in units of about one point spacing."""

import torch
from torch import Tensor, nn

from sumi_refiner.geometry.mirrors import Cells
from sumi_refiner.geometry.surface import Planes, normal_products, shrinkage
from sumi_refiner.ops.fusion import fused

PLANE_FEATURES = 17
CELL_FEATURES = 5


class NeighbourAttention(nn.Module):
    """Cross-attention from points to their nearest points of another cloud, by relative position.

    Keys and values are the offset and its squared length, so a head's query chooses a direction and a
    radius. That costs four numbers a neighbour where a projected key would cost the whole width.
    """

    HEADS = 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, self.HEADS * 4)
        with torch.no_grad():
            self.query.bias.view(self.HEADS, 4)[:, 3] = -torch.arange(self.HEADS)

    def forward(self, features: Tensor, offsets: Tensor) -> Tensor:
        """Features (B, N, width) and offsets (B, 3, k, N) -> (B, heads, 4, N)."""
        return _attended(self.query(features).to(offsets.dtype), offsets)


@fused("bn., b..n -> b..n")
def _attended(queries: Tensor, offsets: Tensor) -> Tensor:
    offsets = offsets * shrinkage(offsets.square().sum(dim=1, keepdim=True))
    keys = torch.cat([offsets, offsets.square().sum(dim=1, keepdim=True)], dim=1)[:, None]
    queries = queries.mT.contiguous().unflatten(1, (-1, 4, 1))
    weights = (queries * keys).sum(dim=2, keepdim=True).softmax(dim=3)
    return (weights * keys).sum(dim=3)


def describe_cells(cells: Cells) -> Tensor:
    """Features (B, V * CELL_FEATURES, N) of each point's V cells."""
    return torch.cat([cells.load.log1p() / 2, cells.pull, cells.remoteness], dim=2).flatten(1, 2)


def describe_planes(planes: Planes) -> tuple[Tensor, Tensor]:
    """Describe V planes near each point.

    Returns:
        Features (B, V * PLANE_FEATURES, N), and two bounded moves for each plane, (B, 2 * V, 3, N): to its
        point, and straight onto it.
    """
    return _described(*planes)


@fused("b..n, b..n, b..n -> b.n, b..n")
def _described(to_point: Tensor, to_centroid: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
    squared = to_point.square().sum(dim=2, keepdim=True)
    shrink = shrinkage(squared)
    onto = normals * ((normals * to_centroid).sum(dim=2, keepdim=True) * shrink)
    towards = to_point * shrink
    # Inside a surface a point is amid its neighbours; at the scan's edge it is not.
    inwards = 2 * (to_centroid - to_point)
    description = torch.cat(
        [towards, 2 * onto, inwards, normal_products(normals), shrink, 1 / (1 + 8 * squared)], dim=2
    )
    return description.flatten(1, 2), torch.cat([towards, onto], dim=1)
