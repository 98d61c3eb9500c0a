"""The mirror planes of an object in any pose, found by ICP of its reflected points against itself."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.geometry.surface import transform
from sumi_refiner.geometry.vectors import along, squared

# The identity, the three best mirrors, and the half turn that the first two make.
VIEWS = 5
STARTS = 40  # They leave no direction more than about 15 degrees away.
FINALISTS = 6
# Where the scan overlaps its own image, both sides are exact. Such a match counts for this many others.
OVERLAP_WEIGHT = 150
# ICP's steps fall short, since each holds its matches fixed.
OVERSHOOT = 1.4


class _Matches(NamedTuple):
    """For S planes and P probes: `residual` (B, S, 1, P) and its `jacobian` (B, S, 4, P) by the plane."""

    residual: Tensor
    jacobian: Tensor
    squared_gap: Tensor
    found: Tensor


def find_mirrors(scan: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
    """Find the three planes that best reflect an object onto itself.

    Args:
        scan, predicted: (B, M, 10) points with the normal, centroid and radius of their neighbourhoods, in
            farthest-first order, and in units of about the distance between the predicted ones.

    Returns:
        The (B, VIEWS, 4, 3) affine maps `[x, 1] @ map` of the views, and (B, VIEWS) how badly each fits.
    """
    surface = torch.cat([predicted[..., 6:9], predicted[..., 3:6]], dim=2)  # Centroids are less noisy.

    def probes(count: int) -> Tensor:
        return torch.cat([scan[:, :count, :3], surface[:, :count, :3]], dim=1)

    normals = _hemisphere(scan).expand(len(scan), -1, -1)
    planes = torch.cat([normals, transform(normals, surface[..., :3].mean(dim=1)[..., None])], dim=2)
    planes = _best(*_fitted(planes, probes(32), surface, 3), FINALISTS)[0]
    planes = _best(*_fitted(planes, probes(128), surface, 3), 3)[0]
    planes, misfit = _best(*_fitted(planes, probes(256), surface, 5, scan), 3)

    normals, offsets = planes[..., None, :3], planes[..., None, 3:]
    identity = torch.eye(4, 3, dtype=planes.dtype, device=planes.device).expand(len(planes), 1, 4, 3)
    mirrors = identity - 2 * torch.cat([normals.mT, -offsets], dim=2) * normals
    first, second = mirrors[:, :1], mirrors[:, 1:2]
    half_turn = transform(first, second[:, :, :3]) + functional.pad(second[:, :, 3:], (0, 0, 3, 0))
    misfits = torch.cat([torch.zeros_like(misfit[:, :1]), misfit, misfit[:, :2].sum(1, keepdim=True)], dim=1)
    return torch.cat([identity, mirrors, half_turn], dim=1), misfits


def _hemisphere(like: Tensor) -> Tensor:
    """(STARTS, 3) directions on a Fibonacci spiral."""
    index = torch.arange(STARTS, dtype=like.dtype, device=like.device)
    height, angle = (index + 0.5) / STARTS, index * math.pi * (3 - 5**0.5)
    ring = (1 - height.square()).sqrt()
    return torch.stack([ring * angle.cos(), ring * angle.sin(), height], dim=1)


def _fitted(
    planes: Tensor, probes: Tensor, surface: Tensor, rounds: int, scan: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Improve (B, S, 4) planes n . x = d by Gauss-Newton steps. Return them, and their (B, S) misfits."""
    damping = torch.diag(torch.cat([planes.new_full((3,), 0.1), planes.new_full((1,), 0.002)]))
    for left in range(rounds, 0, -1):
        residual, jacobian, _, _ = _match(planes, probes, surface, sliding=0.1)
        typical = (residual + 0.02).log().mean(dim=3, keepdim=True).exp()
        weights = 1 / (1 + (residual / (6 * typical)).square())
        weighted = jacobian * (weights / weights.sum(dim=3, keepdim=True))
        system = transform(weighted, torch.cat([jacobian, residual], dim=2).mT)
        if scan is not None:
            system = system + OVERLAP_WEIGHT * _overlap_system(planes, scan, tolerance=0.075 * (left + 1))
        planes = (
            planes - OVERSHOOT * torch.linalg.solve_ex(system[..., :4] + damping, system[..., 4:])[0][..., 0]
        )
        planes = torch.cat([functional.normalize(planes[..., :3], dim=2), planes[..., 3:]], dim=2)
    residual, _, squared_gap, _ = _match(planes, probes, surface, sliding=0.1)
    return planes, (residual + 0.5 * squared_gap.sqrt()).log1p().mean(dim=(2, 3))


def _overlap_system(planes: Tensor, scan: Tensor, tolerance: float) -> Tensor:
    """The (B, S, 4, 5) normal equations of the scan's points whose images land on the scan."""
    some = scan[:, :512]
    residual, jacobian, squared_gap, found = _match(planes, some[..., :3], scan, sliding=0)
    normals = some[:, None, :, 3:6].mT
    reflected = normals - 2 * along(planes[..., :3, None], normals)
    parallel = (reflected * found[:, :, 3:6]).sum(dim=2, keepdim=True).square()
    aside = (squared_gap - residual.square()) / (found[:, :, 9:] + 1e-3).square()
    weights = parallel * torch.exp(-aside.clamp(0, 30)) / (1 + (residual / tolerance).square()).square()
    return transform(jacobian * (weights / some.shape[1]), torch.cat([jacobian, residual], dim=2).mT)


def _match(planes: Tensor, probes: Tensor, surface: Tensor, sliding: float) -> _Matches:
    """Reflect (B, P, 3) `probes`, and measure each across the nearest tangent plane of (B, M, 6+) `surface`.

    Distance along that plane counts by `sliding`, which is what holds the edges together.
    """
    source, normal = probes.mT.contiguous()[:, None], planes[:, :, :3, None]
    height = (source * normal).sum(dim=2, keepdim=True) - planes[:, :, 3:, None]
    images = source - 2 * height * normal
    nearest = ops.knn_indices(images.mT.flatten(1, 2), surface[..., :3], 1)
    found = ops.gather_rows(surface, nearest.view(*planes.shape[:2], -1)).mT.contiguous()
    gap = images - found[:, :, :3]
    across = along(found[:, :, 3:6], gap) + sliding * gap
    across = across * (squared(across) + 1e-12).rsqrt()
    lean = (across * normal).sum(dim=2, keepdim=True)
    by_tilt = lean * source + height * across
    jacobian = 2 * torch.cat([along(normal, by_tilt) - by_tilt, lean], dim=2)
    return _Matches((across * gap).sum(dim=2, keepdim=True), jacobian, squared(gap), found)


def _best(planes: Tensor, misfit: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` best of (B, S, 4) planes that point different ways, and their misfits."""
    normals = planes[..., :3]
    beaten = (transform(normals, normals.mT).abs() > 0.93) & (misfit[:, None] < misfit[..., None])
    chosen = (misfit + 100 * beaten.any(dim=2)).argsort(dim=1, stable=True)[:, :count]
    return ops.gather_rows(planes, chosen), misfit.gather(1, chosen)
