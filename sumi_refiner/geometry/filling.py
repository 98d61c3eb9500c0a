"""Even points of any density on the surface that a few thousand points outline."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner.geometry.surface import fit_planes, neighbour_offsets
from sumi_refiner.ops.numba_backend.compiling import kernel

LINKS = 14
STEEPEST = 0.7  # The sine of the steepest link from a flat sheet.
OVERLAP = 1.6  # Triangles grow by this much, which closes the cracks between them.
# Of this many darts for each point wanted, those kept each have an area of this many radii, squared.
DARTS, SPACING_IN_RADII = 4, 1.4


class Blend(NamedTuple):
    """Points inside triangles: their (M, 3) `corners`, which are rows of an outline, and (M, 3) `weights`."""

    corners: Tensor
    weights: Tensor

    def of(self, values: Tensor) -> Tensor:
        """The (M, C) values at the points, from those (N, C) of the outline."""
        corners, weights = self.corners.T, self.weights.T[..., None]
        return sum(values.index_select(0, corners[n]) * weights[n] for n in range(3))  # type: ignore[return-value]


class Web(NamedTuple):
    """The `links` (M, LINKS) of an outline's first M points, usable ones first, and how many are `usable`.

    `areas` (M,) is the surface that each point stands for.
    """

    links: Tensor
    usable: Tensor
    areas: Tensor

    def darts(self, count: int, rng: np.random.Generator) -> Blend:
        """`count` random points, each in a triangle of a point and two of its links."""
        uniform = torch.from_numpy(rng.random((5, count), dtype=np.float32))
        shares = self.areas.double().cumsum(0) / self.areas.double().sum()
        places = (torch.from_numpy(rng.permutation(count)) + uniform[0].double()) / count
        first = torch.searchsorted(shares, places).clamp(max=len(shares) - 1)
        others = self.links.flatten()[
            first * self.links.shape[1] + (uniform[1:3] * self.usable[first]).long()
        ]
        low, high = torch.minimum(uniform[3], uniform[4]), torch.maximum(uniform[3], uniform[4])
        weights = (torch.stack([low, high - low, 1 - high]) - 1 / 3) * OVERLAP + 1 / 3
        return Blend(torch.cat([first[None], others]).T, weights.T)


def web(outline: Tensor, count: int, reach: float) -> Web:
    """Link each of the first `count` of (N, 3) points to those within `reach` that share its sheet."""
    own = outline[:count]
    links = ops.knn_indices(own[None], outline[None], min(LINKS + 1, len(outline)))[0, :, 1:]
    offsets = (outline[links] - own[:, None]).permute(2, 1, 0).contiguous()
    normals = fit_planes(offsets[None, :, :6])[1][0]
    lengths = offsets.square().sum(dim=0).sqrt()
    # A link that leaves a flat sheet steeply is a bridge to another, such as the far side of a plate.
    usable = ((lengths < reach) & ((offsets * normals[:, None]).sum(dim=0).abs() <= STEEPEST * lengths)).T
    links = links.gather(1, (~usable).to(torch.uint8).argsort(dim=1, stable=True))
    counts = usable.sum(dim=1)
    areas = lengths[:6].clamp(max=reach).square().mean(dim=0) * (counts >= 2)
    return Web(links, counts, 0.9 * areas)


def smoothed(points: Tensor, support: Tensor, k: int) -> Tensor:
    """Move (N, 3) points onto the plane of their k nearest of (M, 3) `support`, as far as that is flat."""
    to_centroid, normals = fit_planes(neighbour_offsets(points[None], support[None], k))
    flatness = normals.square().sum(dim=1, keepdim=True)
    return points + (normals * (normals * to_centroid).sum(dim=1, keepdim=True) * flatness)[0].T


def spread_out(points: Tensor, radius: float | Tensor) -> Tensor:
    """The rows of (N, 3) points that are `radius`, one or (N,), from each earlier one that is kept."""
    radii = torch.as_tensor(radius).expand(len(points))
    cell = 2 * float(radii.max()) if len(points) else 1
    heads = np.full(2 ** (len(points).bit_length() + 1), -1, np.int32)
    kept = _spread_out((points / cell).contiguous().numpy(), (radii / cell).square().numpy(), heads)
    return torch.from_numpy(np.flatnonzero(kept))


@kernel
def _spread_out(points: np.ndarray, squared_radii: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """No radius is over 0.5, so a ball meets eight unit cells. Each hashes to a list that `heads` starts."""
    following, kept, mask = np.empty(len(points), np.int32), np.zeros(len(points), np.bool_), len(heads) - 1
    for row in range(len(points)):
        x, y, z = points[row, 0], points[row, 1], points[row, 2]
        i, j, k = int(np.floor(x)), int(np.floor(y)), int(np.floor(z))
        di, dj, dk = 1 if x - i > 0.5 else -1, 1 if y - j > 0.5 else -1, 1 if z - k > 0.5 else -1
        free, own = True, 0
        for cell in range(8):
            a, b, c = i + di * (cell & 1), j + dj * (cell >> 1 & 1), k + dk * (cell >> 2)
            slot = (a * 73856093 ^ b * 19349663 ^ c * 83492791) & mask
            own, other = slot if cell == 0 else own, heads[slot]
            while free and other >= 0:
                free = (points[other, 0] - x) ** 2 + (points[other, 1] - y) ** 2 + (
                    points[other, 2] - z
                ) ** 2 >= squared_radii[row]
                other = following[other]
            if not free:
                break
        if free:
            kept[row], following[row], heads[own] = True, heads[own], row
    return kept
