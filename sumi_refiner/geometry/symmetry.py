"""The mirror planes of an object in any pose, found by ICP of its reflected points against itself."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.geometry.surface import transform
from sumi_refiner.geometry.vectors import along, hemisphere, squared
from sumi_refiner.ops.fusion import average, fused, row_count, total

# The identity, the three best mirrors, and the half turn that the first two make.
VIEWS = 5
STARTS = 40  # They leave no direction more than about 15 degrees away.
FINALISTS = 6
# Where the scan overlaps its own image, both sides are exact. Such a match counts for this many others.
OVERLAP_WEIGHT = 150
# ICP's steps fall short, since each holds its matches fixed.
OVERSHOOT = 1.4
# Distance along a tangent plane counts by this much, which is what holds the edges together.
SLIDING = 0.1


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

    planes = _best(*_fitted(_starts(surface), probes(32), surface, 3), FINALISTS)[0]
    planes = _best(*_fitted(planes, probes(128), surface, 3), 3)[0]
    return _views(*_best(*_fitted(planes, probes(256), surface, 5, scan), 3))


@fused("b.., b. -> b..., b.")
def _views(planes: Tensor, misfit: Tensor) -> tuple[Tensor, Tensor]:
    normals, offsets = planes[..., None, :3], planes[..., None, 3:]
    identity = torch.eye(4, 3, dtype=planes.dtype, device=planes.device).expand(len(planes), 1, 4, 3)
    mirrors = identity - 2 * torch.cat([normals.mT, -offsets], dim=2) * normals
    first, second = mirrors[:, :1], mirrors[:, 1:2]
    half_turn = transform(first, second[:, :, :3]) + second * (1 - identity.sum(dim=3, keepdim=True))
    misfits = torch.cat([torch.zeros_like(misfit[:, :1]), misfit, misfit[:, :2].sum(1, keepdim=True)], dim=1)
    return torch.cat([identity, mirrors, half_turn], dim=1), misfits


@fused("bn. -> b..")
def _starts(surface: Tensor) -> Tensor:
    """(B, STARTS, 4) planes through the middle of the surface, with normals on a Fibonacci spiral."""
    normals = hemisphere(STARTS, surface).expand(len(surface), -1, -1)
    return torch.cat([normals, (normals * average(surface[..., :3], 1)).sum(dim=2, keepdim=True)], dim=2)


def _fitted(
    planes: Tensor, probes: Tensor, surface: Tensor, rounds: int, scan: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Improve (B, S, 4) planes n . x = d by Gauss-Newton steps. Return them, and their (B, S) misfits."""
    some = None if scan is None else scan[:, : probes.shape[1]]
    tolerances = [None] * rounds if scan is None else _tolerances(rounds, scan)
    for tolerance in tolerances:
        nearest = _nearest(planes, probes, surface, some, scan)
        planes = _improved(planes, nearest, probes, surface, some, scan, tolerance)
    return planes, _misfit(planes, probes, surface, _nearest(planes, probes, surface, None, None)[:, :, 0])


def _tolerances(rounds: int, like: Tensor) -> Any:
    """For each round, (1,): how far from the scan an image may land. It narrows."""
    return torch.linspace(0.075 * (rounds + 1), 0.15, rounds, dtype=like.dtype, device=like.device).split(1)


@fused("bs., bn., bm., bn., bm. -> bs.n")
def _nearest(
    planes: Tensor, probes: Tensor, surface: Tensor, some: Tensor | None, scan: Tensor | None
) -> Tensor:
    """(B, S, 1 or 2, P): the rows of `surface` nearest to the `probes`' images, and of `scan` for `some`."""
    found = [
        ops.knn_indices(_reflected(planes, queries[..., :3])[2].mT.flatten(1, 2), table[..., :3], 1)
        for queries, table in ((probes, surface), (some, scan))
        if queries is not None and table is not None
    ]
    return torch.stack([rows.view(*planes.shape[:2], -1) for rows in found], dim=2)


@fused("bs., bs.n, bn., bm., bn., bm., . -> bs.")
def _improved(
    planes: Tensor,
    nearest: Tensor,
    probes: Tensor,
    surface: Tensor,
    some: Any,
    scan: Any,
    tolerance: Tensor | None,
) -> Tensor:
    """One step. With a `tolerance`, it also lays `some` points of the `scan` on the scan itself."""
    matches = _match(planes, probes, surface, nearest[:, :, 0], SLIDING)
    typical = average((matches.residual + 0.02).log(), 3).exp()
    weights = 1 / (1 + (matches.residual / (6 * typical)).square())
    system = _normal_equations(matches, weights) / total(weights, 3)
    if tolerance is not None:
        system = system + OVERLAP_WEIGHT * _overlap_system(planes, some, scan, nearest[:, :, 1], tolerance)
    damping = torch.eye(4, 5, dtype=planes.dtype, device=planes.device)
    damping = torch.cat([0.1 * damping[:3], 0.002 * damping[3:]])
    planes = planes - OVERSHOOT * _solved(system + damping)
    return torch.cat([functional.normalize(planes[..., :3], dim=2), planes[..., 3:]], dim=2)


@fused("bs., bn., bm., bsn -> bs")
def _misfit(planes: Tensor, probes: Tensor, surface: Tensor, nearest: Tensor) -> Tensor:
    residual, _, squared_gap, _ = _match(planes, probes, surface, nearest, SLIDING)
    return average((residual + 0.5 * squared_gap.sqrt()).log1p(), 3)[:, :, 0, 0]


def _overlap_system(planes: Tensor, some: Tensor, scan: Tensor, nearest: Tensor, tolerance: Tensor) -> Tensor:
    """The (B, S, 4, 5) normal equations of `some` points of the scan, where their images land on it."""
    matches = residual, _, squared_gap, found = _match(planes, some[..., :3], scan, nearest, 0)
    normals = some[:, None, :, 3:6].mT
    reflected = normals - 2 * along(planes[..., :3, None], normals)
    parallel = (reflected * found[:, :, 3:6]).sum(dim=2, keepdim=True).square()
    aside = (squared_gap - residual.square()) / (found[:, :, 9:] + 1e-3).square()
    weights = parallel * torch.exp(-aside.clamp(0, 30)) / (1 + (residual / tolerance).square()).square()
    return _normal_equations(matches, weights) / row_count(some, 1)


def _normal_equations(matches: _Matches, weights: Tensor) -> Tensor:
    columns = torch.cat([matches.jacobian, matches.residual], dim=2)
    return total((matches.jacobian * weights)[:, :, :, None] * columns[:, :, None], 4)[..., 0]


def _solved(system: Tensor) -> Tensor:
    """The (..., 4) x with A x = y, of (..., 4, 5) [A y]. A is positive definite, so it needs no pivots."""
    for _ in range(4):
        # The row that is dealt with goes last, and its column is dropped.
        row = system[..., :1, 1:] / system[..., :1, :1]
        system = torch.cat([system[..., 1:, 1:] - system[..., 1:, :1] * row, row], dim=-2)
    return system[..., 0]


def _reflected(planes: Tensor, probes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(B, P, 3) `probes` as (B, 1, 3, P), their (B, S, 1, P) heights over the planes, and their images."""
    source, normal = probes.mT.contiguous()[:, None], planes[:, :, :3, None]
    height = (source * normal).sum(dim=2, keepdim=True) - planes[:, :, 3:, None]
    return source, height, source - 2 * height * normal


def _match(planes: Tensor, probes: Tensor, surface: Tensor, nearest: Tensor, sliding: float) -> _Matches:
    """Reflect (B, P, 3) `probes`, and measure each across its `nearest` plane of (B, M, 6+) `surface`."""
    (source, height, images), normal = _reflected(planes, probes), planes[:, :, :3, None]
    found = ops.gather_rows(surface, nearest).mT.contiguous()
    gap = images - found[:, :, :3]
    across = along(found[:, :, 3:6], gap) + sliding * gap
    across = across * (squared(across) + 1e-12).rsqrt()
    lean = (across * normal).sum(dim=2, keepdim=True)
    by_tilt = lean * source + height * across
    jacobian = 2 * torch.cat([along(normal, by_tilt) - by_tilt, lean], dim=2)
    return _Matches((across * gap).sum(dim=2, keepdim=True), jacobian, squared(gap), found)


def _best(planes: Tensor, misfit: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` best of (B, S, 4) planes that point different ways, and their misfits."""
    chosen = _handicapped(planes, misfit, planes, misfit).argsort(dim=1, stable=True)[:, :count]
    return planes.gather(1, chosen[..., None].expand(-1, -1, 4)), misfit.gather(1, chosen)


@fused("bs., bs, b.., b. -> bs")
def _handicapped(planes: Tensor, misfit: Tensor, rivals: Tensor, rival_misfit: Tensor) -> Tensor:
    alike = transform(planes[..., :3], rivals[..., :3].mT).abs() > 0.93
    return misfit + 100 * (alike & (rival_misfit[:, None] < misfit[..., None])).any(dim=2)
