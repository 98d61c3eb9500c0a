"""From the points that a surface head landed to the surface that a scan lacks, evenly and at its density.

Everything is on the CPU and in a `Scan`'s frame, where the scan's longest side is about 1.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner.geometry.filling import DARTS, SPACING_IN_RADII, Blend, Web, smoothed, spread_out, web
from sumi_refiner.geometry.patches import spacing_and_reach
from sumi_refiner.geometry.sight import Rays
from sumi_refiner.pipeline.scan import Scan

# The least chances, of being right and of not being far off, that a point needs.
TRUSTED = 0.3, 0.8
TRUSTED_IN_A_SAMPLE = 0.1, 0.3
OUTLINE_RADIUS, LINK_REACH = 0.011, 0.06
SMOOTHING = 12
# A place is missing if it is this far from the scan, and further than the scan's own points are apart.
LEAST_GAP = 0.01
RIM_IN_SPACINGS = 0.75
COARSEST_SPACING = 0.009
# A back side gets no more points than this. Holes get the scan's density, up to a share of its points.
USUAL_MOST, MOST_SHARE, MOST_GENERATED = 16_384, 0.25, 1_000_000
PARTIAL_SHARE = 0.25
SURE, POWER, THINNEST = 0.9, 3, 0.25
RAY_POINTS = 32_768


class Landing(NamedTuple):
    """A surface head's (Q, 3) `points`, and their (Q, 2) `chances` of being right and not far off."""

    points: Tensor
    chances: Tensor


class Missing(NamedTuple):
    """(M, 3) `points` and their (M,) `confidence`, best first.

    `outline` (n, 3) is a thin sample of the same surface, and `certainty` the mean confidence of all that
    the model took to be missing, whether it was kept or not.
    """

    points: Tensor
    confidence: Tensor
    outline: Tensor
    certainty: float


class _Sheet(NamedTuple):
    """An `outline` (n, 4) of points and their confidence, and its `web`."""

    outline: Tensor
    web: Web

    def thrown(self, count: int, rng: np.random.Generator) -> Tensor:
        blend: Blend = self.web.darts(count, rng)
        return blend.of(self.outline)


def missing_surface(scan: Scan, landing: Landing, *, count: int | None, sample: bool) -> Missing:
    """The trusted surface that `scan` lacks: `count` points, or as many as match the scan's density."""
    rng, measured = np.random.default_rng(scan.seed), torch.from_numpy(scan.detail)
    spacing, reach = map(float, spacing_and_reach(measured[None]))
    gaps, nearest = _nearest(landing.points, measured)
    lacking = gaps > max(LEAST_GAP, reach)
    certainty = float(landing.chances[lacking, 0].mean()) if lacking.sum() > len(gaps) // 10 else 1.0

    rim_gap = RIM_IN_SPACINGS * spacing
    trusted = (landing.chances > torch.tensor(TRUSTED_IN_A_SAMPLE if sample else TRUSTED)).all(dim=1)
    if _area(landing.points[trusted & lacking]) > PARTIAL_SHARE * _area(measured[:4096]):
        # A view also has too few points where it grazes the surface. A whole scan is left as sparse as it is.
        lacking, rim_gap = gaps > LEAST_GAP, min(rim_gap, LEAST_GAP)
    rays = _rays(scan, measured, landing.points[trusted & lacking])
    unseen = torch.ones_like(trusted) if rays is None else ~rays.cross(landing.points)
    rows = torch.cat([landing.points, landing.chances[:, :1]], dim=1)
    core = trusted & lacking & unseen
    chosen = core
    if core.any():  # The gap between what is plainly missing and the scan's rim is missing too.
        beside = _nearest(landing.points, landing.points[core])[0] < 2 * max(LEAST_GAP, spacing)
        chosen = core | (trusted & unseen & beside & (gaps > rim_gap))
    # A scan that is denser than the landed points lends them its rim, so that the two meet.
    near_rim = chosen & (gaps < LINK_REACH) & (spacing < OUTLINE_RADIUS)
    sheet = _sheet(rows[chosen], measured[nearest[near_rim].unique()])

    def allowed(candidates: Tensor) -> Tensor:
        candidates = candidates[_nearest(candidates[:, :3], measured)[0] > rim_gap]
        return (
            candidates if rays is None or not len(candidates) else candidates[~rays.cross(candidates[:, :3])]
        )

    def evenly(sheet: _Sheet, wanted: float) -> Tensor:
        darts = sheet.thrown(math.ceil(DARTS * wanted), rng)
        radius = math.sqrt(float(sheet.web.areas.sum()) / wanted) / SPACING_IN_RADII
        return allowed(darts[spread_out(darts[:, :3], radius * _density(darts[:, 3]).rsqrt())])

    result, wanted = rows[:0], 0.0
    if sheet is not None:
        own_spacing = min(spacing * math.sqrt(len(measured) / scan.point_count), COARSEST_SPACING)
        most = min(max(USUAL_MOST, MOST_SHARE * scan.point_count), MOST_GENERATED)
        wanted = min(float(sheet.web.areas.sum()) / max(own_spacing, 1e-5) ** 2, most)
        result = evenly(sheet, max(wanted, 1))
    if count is not None and sheet is not None and 0 < len(result) < count:
        result = evenly(sheet, 1.1 * count * min(wanted / len(result), 2))
    if count is not None and len(result) > count:
        result = _best_spread(result, count)
    if count is not None and len(result) < count:
        result = torch.cat([result, _make_up(rows, unseen, count - len(result), rng)])
    result = result[result[:, 3].argsort(descending=True, stable=True)]
    outline = result[:, :3] if sheet is None else sheet.outline[: len(sheet.web.links), :3]
    return Missing(result[:, :3], result[:, 3], outline, certainty)


def _sheet(rows: Tensor, rim: Tensor) -> _Sheet | None:
    """Join (n, 4) points with their confidence to one another and to the scan's (r, 3) `rim`."""
    if len(rows) < 4:
        return None
    best = rows[spread_out(rows[:, :3], OUTLINE_RADIUS)]
    best[:, :3] = smoothed(best[:, :3], rows[:, :3], SMOOTHING)
    rim = rim[spread_out(rim, OUTLINE_RADIUS)]
    outline = torch.cat([best, torch.cat([rim, torch.ones(len(rim), 1)], dim=1)])
    if len(outline) < 4:
        return None
    links = web(outline[:, :3], len(best), LINK_REACH)
    areas = links.areas * _density(best[:, 3])
    return _Sheet(outline, links._replace(areas=areas)) if areas.any() else None


def _density(confidence: Tensor) -> Tensor:
    """Doubtful surface is drawn more thinly, so that it weighs less in a mesh or a fit."""
    return ((confidence / SURE) ** POWER).clamp(THINNEST, 1)


def _best_spread(rows: Tensor, count: int) -> Tensor:
    """`count` of (n, 4) rows, evenly from the surest: the fewer are wanted, the surer they are."""
    if count > 0.8 * len(rows):  # They are in random order.
        return rows[:count]
    surest = rows[rows[:, 3].topk(math.ceil(len(rows) * (count / len(rows)) ** 0.25))[1]]
    return surest[ops.farthest_points(surest[None, :, :3], count)[0]]


def _make_up(rows: Tensor, unseen: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """`count` more points, when too little is missing: beside the surest of (Q, 4) rows, wherever they are."""
    surest = rows[(rows[:, 3] + unseen).topk(-(-len(rows) // 4))[1]]
    extra = surest[torch.arange(count) % len(surest)]
    nearby = surest[ops.knn_indices(surest[None, :, :3], surest[None, :, :3], min(4, len(surest)))[0]]
    shares = torch.from_numpy(rng.dirichlet(np.ones(nearby.shape[1]), count).astype(np.float32))
    return extra.lerp((nearby[torch.arange(count) % len(surest)] * shares[..., None]).sum(dim=1), 0.5)


def _rays(scan: Scan, measured: Tensor, expected: Tensor) -> Rays | None:
    """The sensor's rays. With no sensor they are the origin's, if the scan is plainly in a camera's frame.

    It is if the origin sees all of the scan, and what the model has `expected` lies behind it from there.
    """
    if scan.sensor is not None:
        return Rays(torch.from_numpy(scan.sensor), measured[:RAY_POINTS])
    x, y, z = scan.centre
    if not len(expected) or abs(z) < max(abs(x), abs(y), 0.8 * scan.size):
        return None
    rays = Rays(torch.from_numpy(scan.enter(np.zeros((1, 3)))[0]), measured[:RAY_POINTS])
    return rays if rays.sees_all and rays.cross(expected).float().mean() < 0.05 else None


def _area(points: Tensor) -> int:
    """A measure of the surface that (N, 3) points cover."""
    return len(spread_out(points, 0.04))


def _nearest(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    if not len(queries):
        return torch.zeros(0), torch.zeros(0, dtype=torch.long)
    gaps, rows = ops.nearest(queries[None], points[None])
    return gaps[0], rows[0]
