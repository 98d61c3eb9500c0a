"""From the points that a surface head landed to the surface that a scan lacks, evenly and at its density.

Everything is on the CPU and in a `Scan`'s frame, where the scan's longest side is about 1. A row of four
numbers is a point and its confidence.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.geometry.filling import DARTS, SPACING_IN_RADII, Web, smoothed, spread_out, web
from sumi_refiner.geometry.patches import MOST_POINTS, spacing_and_reach
from sumi_refiner.geometry.sight import Rays
from sumi_refiner.geometry.surface import fit_planes, neighbour_offsets
from sumi_refiner.pipeline.scan import Scan

# The least chances, of being right and of not being far off, that a point needs.
TRUSTED = 0.3, 0.9
TRUSTED_TO_CLOSE = 0.5  # Of not being far off, for a point that closes the shape.
LEAST_GAP = 0.01  # Nearer than this to the scan, nothing starts a patch of generated surface.
RIM_IN_SPACINGS = 1.4
PLAIN_HOLE = 0.03
HOVERING = 0.04
# A scan that lacks more than this share of its own area is a partial view. A grid of points nearly always is.
PARTIAL_SHARE, PARTIAL_SHARE_OF_A_GRID = 0.5, 0.04
OUTLINE_RADIUS, LINK_REACH, RIM_REACH = 0.011, 0.06, 0.03
SMOOTHING = 6
COARSEST_SPACING = 0.009
SURE, THINNEST = 0.95, 0.25
# A back side gets no more points than this. Holes get the scan's density, up to a share of its points.
USUAL_MOST, MOST_SHARE, MOST_GENERATED = 16_384, 0.25, 1_000_000
RAY_POINTS = 32_768
ORIGIN_DOUBT = 0.08


class Landing(NamedTuple):
    """A surface head's (Q, 3) `points`, and their (Q, 2) `chances` of being right and not far off.

    Those that are `closing` (Q,) lie on the boundary of the likeliest solid.
    """

    points: Tensor
    chances: Tensor
    closing: Tensor


class Missing(NamedTuple):
    """(M, 3) `points` and their (M,) `confidence`, best first.

    `outline` (n, 3) is a thin sample of the same surface. `certainty` is the mean confidence of all that the
    model added to a partial view, whether it was kept or not.
    """

    points: Tensor
    confidence: Tensor
    outline: Tensor
    certainty: float


class _Gaps(NamedTuple):
    """How Q points lie to a scan whose own points are `spacing` apart.

    Attributes:
        to_nearest: (Q, 3).
        lacking: (Q,), the points where the scan plainly has none.
        clear: (Q,), those that may outline the surface beside them. No generated point is within `rim`.
    """

    to_nearest: Tensor
    lacking: Tensor
    clear: Tensor
    spacing: float
    rim: float
    is_partial: bool


class _Sheet(NamedTuple):
    """An `outline` (n, 4), and its `web`, whose areas count doubtful surface for less."""

    outline: Tensor
    web: Web

    @property
    def area(self) -> float:
        return float(self.web.areas.sum())

    def evenly(self, count: float, rng: np.random.Generator) -> Tensor:
        """About `count` rows, in random order."""
        darts = self.web.darts(math.ceil(DARTS * count), rng).of(self.outline)
        darts[:, 3].clamp_(self.outline[:, 3].min(), self.outline[:, 3].max())
        radius = math.sqrt(self.area / count) / SPACING_IN_RADII
        return darts[spread_out(darts[:, :3], radius * _density(darts[:, 3]).rsqrt())]


def missing_surface(scan: Scan, landing: Landing, *, count: int | None, sample: bool) -> Missing:
    """The trusted surface that `scan` lacks: `count` points, or as many as match the scan's density."""
    rng, measured = np.random.default_rng(scan.seed), torch.from_numpy(scan.detail)
    gaps, rows = _gaps(landing, measured), torch.cat([landing.points, landing.chances[:, :1]], dim=1)
    trusted = (landing.chances > torch.tensor(TRUSTED)).all(dim=1)
    trusted |= landing.closing & (landing.chances[:, 1] > (0 if sample else TRUSTED_TO_CLOSE))
    rays = _rays(scan, measured, landing.points[trusted & gaps.lacking])

    def unseen(points: Tensor) -> Tensor:
        return torch.ones(len(points), dtype=torch.bool) if rays is None else ~rays.cross(points[:, :3])

    def filled(sheet: _Sheet, count: float) -> Tensor:
        found = sheet.evenly(count, rng)
        return found[(_distances(found, measured) > gaps.rim) & unseen(found)]

    possible = unseen(rows)
    sheet, result = _sheet(rows, trusted & possible, gaps), rows[:0]
    if sheet is not None:
        spacing = min(max(gaps.spacing * math.sqrt(len(measured) / scan.point_count), 1e-5), COARSEST_SPACING)
        most = min(max(USUAL_MOST, MOST_SHARE * scan.point_count), MOST_GENERATED)
        wanted = min(max(sheet.area / spacing**2, 1), most)
        result = filled(sheet, wanted)
        if count is not None and 0 < len(result) < count:
            result = filled(sheet, 1.1 * count * min(wanted / len(result), 2))
    if count is not None and len(result) > count:
        result = _best_spread(result, count)
    if count is not None and len(result) < count:
        result = torch.cat([result, _made_up(rows, possible, count - len(result), rng)])

    result = result[result[:, 3].argsort(descending=True, stable=True)]
    outline = result[:0, :3] if sheet is None else sheet.outline[: len(sheet.web.links), :3]
    certainty = float(rows[gaps.lacking, 3].mean()) if gaps.is_partial else 1.0
    return Missing(result[:, :3], result[:, 3], outline, certainty)


def _gaps(landing: Landing, measured: Tensor) -> _Gaps:
    spacing, reach = map(float, spacing_and_reach(measured[None]))
    offsets = neighbour_offsets(landing.points[None], measured[None], 6)
    to_nearest, normals = offsets[0, :, 0], functional.normalize(fit_planes(offsets)[1][0], dim=0)
    distances = to_nearest.square().sum(dim=0).sqrt()
    # A point that hovers over measured surface is a less exact copy of it, so only its way along that counts.
    aside = (distances.square() - (to_nearest * normals).sum(dim=0).square()).clamp(min=0).sqrt()
    gaps, rim = aside.where(distances < HOVERING, distances), RIM_IN_SPACINGS * spacing
    lacking = gaps > max(LEAST_GAP, reach)

    likely = landing.points[lacking & (landing.chances[:, 1] > 0.5)]
    lacked, had = (len(spread_out(points, 0.04)) for points in (likely, measured[:MOST_POINTS]))
    if lacked <= had * (PARTIAL_SHARE_OF_A_GRID if reach < 1.3 * spacing else PARTIAL_SHARE):
        # A small hole lies in the scan's own surface. Anything else that near is a blur around an edge.
        lacking &= (distances > PLAIN_HOLE) | (aside > 0.97 * distances)
        return _Gaps(to_nearest.T, lacking, gaps > rim, spacing, rim, is_partial=False)
    # A view also lacks the back of a thin wall, and has too few points where it grazes the surface.
    lacking = distances > LEAST_GAP
    return _Gaps(
        to_nearest.T, lacking, torch.ones_like(lacking), spacing, min(rim, LEAST_GAP), is_partial=True
    )


def _sheet(rows: Tensor, usable: Tensor, gaps: _Gaps) -> _Sheet | None:
    """Join those of the `usable` (Q, 4) rows that the scan lacks, to one another and to its rim."""
    chosen = usable & gaps.lacking
    if chosen.sum() < 4:
        return None
    # The strip between what is plainly missing and the scan's rim is missing too.
    chosen |= usable & gaps.clear & (_distances(rows, rows[chosen]) < PLAIN_HOLE)
    own = rows[chosen][spread_out(rows[chosen, :3], OUTLINE_RADIUS)]
    own[:, :3] = smoothed(own[:, :3], rows[chosen, :3], SMOOTHING)
    # A scan that is denser than the landed points lends them its rim, so that the two meet.
    beside = chosen & (gaps.to_nearest.norm(dim=1) < RIM_REACH) & (gaps.spacing < OUTLINE_RADIUS)
    rim = (rows[:, :3] + gaps.to_nearest)[beside]
    outline = torch.cat([own, functional.pad(rim[spread_out(rim, OUTLINE_RADIUS)], (0, 1), value=1)])
    if len(outline) < 4:
        return None
    links = web(outline[:, :3], len(own), LINK_REACH)
    areas = links.areas * _density(own[:, 3])
    return _Sheet(outline, links._replace(areas=areas)) if areas.any() else None


def _density(confidence: Tensor) -> Tensor:
    """Doubtful surface is drawn more thinly, so that it weighs less in a mesh or a fit."""
    return ((confidence / SURE) ** 3).clamp(THINNEST, 1)


def _best_spread(rows: Tensor, count: int) -> Tensor:
    """`count` of (n, 4) shuffled rows, evenly from the surest: the fewer are wanted, the surer they are."""
    if count > min(0.8 * len(rows), USUAL_MOST):
        return rows[:count]
    surest = rows[rows[:, 3].topk(math.ceil(len(rows) * (count / len(rows)) ** 0.25))[1]]
    return surest[ops.farthest_points(surest[None, :, :3], count)[0]]


def _made_up(rows: Tensor, possible: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """`count` more rows, when too little is missing: among the surest of (Q, 4), on the scan or not."""
    surest = rows[(rows[:, 3] + possible).topk(-(-len(rows) // 4))[1]]
    nearby = ops.knn_indices(surest[None, :, :3], surest[None, :, :3], min(3, len(surest)))[0]
    shares = torch.from_numpy(rng.dirichlet(np.ones(nearby.shape[1]), count).astype(np.float32))
    made = (surest[nearby[torch.arange(count) % len(surest)]] * shares[..., None]).sum(dim=1)
    made[:, 3].clamp_(max=1)
    return made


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
    return rays if rays.sees_all and rays.cross(expected).float().mean() < ORIGIN_DOUBT else None


def _distances(rows: Tensor, others: Tensor) -> Tensor:
    return ops.nearest(rows[None, :, :3], others[None, :, :3])[0][0]
