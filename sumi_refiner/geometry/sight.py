"""Lines of sight: the space that a sensor saw to be empty, and which side of a surface is outside."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.geometry.patches import spacing_and_reach
from sumi_refiner.geometry.surface import fit_planes, neighbour_offsets
from sumi_refiner.geometry.vectors import hemisphere
from sumi_refiner.ops.numba_backend.compiling import kernel

# Lengths are for a scan whose longest side is about 1.
DEPTH_TOLERANCE = 0.003
LAYER_GAP = 0.08
VIEWS, PIXEL = 24, 0.028


class Rays:
    """The lines from a `sensor` (3,) to the (N, 3) points that it measured, which are shuffled."""

    def __init__(self, sensor: Tensor, measured: Tensor) -> None:
        self._sensor = sensor.double()
        # Measured from the middle ray, directions keep their digits in float32 however far the sensor is.
        self._distance = self._sensor.norm()
        self._directions, self._ranges = self._polar(measured)
        self._pitch = 1.2 * spacing_and_reach(self._directions[None])[1][0]
        nearest = ops.knn_indices(self._directions[None, :512], self._directions[None], 2)
        jumps = (self._ranges[nearest[0, :, 1]] - self._ranges[nearest[0, :, 0]]).abs()
        # Whether it could have measured them all: no point lies behind another.
        self.sees_all = bool((jumps > LAYER_GAP).float().mean() < 0.04)

    def cross(self, points: Tensor) -> Tensor:
        """(M,) bool: which of (M, 3) points lie on a line, before its end."""
        directions, ranges = self._polar(points)
        angles, nearest = ops.knn(directions[None], self._directions[None], min(2, len(self._ranges)))
        before = ranges < self._ranges[nearest[0]].amin(dim=1) - DEPTH_TOLERANCE
        return before & (angles[0, :, 0] < self._pitch)

    def _polar(self, points: Tensor) -> tuple[Tensor, Tensor]:
        offsets = points - self._sensor
        ranges = offsets.norm(dim=1, keepdim=True).clamp(min=1e-9)
        directions = offsets / ranges * self._distance.clamp(min=1) + self._sensor
        return directions.float(), (ranges[:, 0] - self._distance).float()


def plane_normals(points: Tensor, support: Tensor, k: int) -> Tensor:
    """Unit normals (N, 3), of either sign, at (N, 3) points, from their k nearest of (M, 3) `support`."""
    return functional.normalize(fit_planes(neighbour_offsets(points[None], support[None], k))[1][0].T, dim=1)


def outward_normals(points: Tensor) -> Tensor:
    """Unit normals (N, 3) of an object's (N, 3) points, each on the side from which it can be seen."""
    normals = plane_normals(points, points, 12)
    views = hemisphere(VIEWS, points)
    across = functional.normalize(torch.linalg.cross(views, views.roll(1, dims=0)), dim=1)
    axes = torch.stack([across, torch.linalg.cross(views, across), views], dim=1)
    projected = axes @ points.T / PIXEL
    projected = projected - projected.amin(dim=2, keepdim=True)
    buried = torch.from_numpy(_buried(projected.numpy(), int(projected[:, :2].max()) + 1))
    facing = views @ normals.T
    # A slanted surface is deep within one pixel. Any more leeway, and a cup's inner wall would show outside.
    leeway = 0.3 + 0.6 * (1 / facing.square().clamp(0.05, 1) - 1).sqrt()
    front, back = 1 / (1 + (buried / leeway).square().square())
    votes = normals * ((front - back) * facing).sum(dim=0)[:, None]
    # A point in a hollow is seen from few sides, so its neighbours vote too.
    neighbours = ops.knn_indices(points[None], points[None], min(7, len(points)))[0]
    for _ in range(2):
        votes = votes[neighbours].sum(dim=1)
    return aligned(normals, votes)


def aligned(normals: Tensor, guides: Tensor) -> Tensor:
    """Flip those of (N, 3) normals that point away from their `guides`."""
    return normals.where((normals * guides).sum(dim=1, keepdim=True) >= 0, -normals)


@kernel
def _buried(projected: np.ndarray, side: int) -> np.ndarray:
    """(2, V, N) for (V, 3, N) columns, rows and depths: how deep a point lies from the front and the back."""
    buried = np.empty((2, len(projected), projected.shape[2]), np.float32)
    for view in range(len(projected)):
        front, back = np.full((side, side), -np.inf), np.full((side, side), np.inf)
        columns, rows, depths = projected[view, 0], projected[view, 1], projected[view, 2]
        for n in range(len(depths)):
            u, v = int(columns[n]), int(rows[n])
            front[u, v], back[u, v] = max(front[u, v], depths[n]), min(back[u, v], depths[n])
        for n in range(len(depths)):
            u, v = int(columns[n]), int(rows[n])
            buried[0, view, n], buried[1, view, n] = front[u, v] - depths[n], depths[n] - back[u, v]
    return buried
