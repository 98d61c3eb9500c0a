"""Refining any network's finished cloud from geometry alone, in any pose, units and row order.

Once, a network over a thousand nodes reads the prediction P, the scan S and their mirror images g(P), g(S):

    w, m, e = nodes(P, S)                       weights, moves, and the error of P
    y       = resample(g(P + m) and g(S), w)    as many points as P has; a point that is drawn keeps its row
    t_first = the timestep of e                 a worse cloud starts later in the schedule, with more noise

The diffusion is of each point's offset from y, in point spacings, and starts from no offset. With v_j the
vectors from y + x_t to its neighbours, to the scan and to the scan's mirror image:

    x0 = x_t + sum_j gates_j(v, t) v_j

A cloud that lies on its scan and is not expected to gain is returned as it came.

Training unrolls the loop. Drawing is not differentiable, so w learns from what each drawn point is worth.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sumi_refiner import ops
from sumi_refiner.diffusion import Sampler, fixed_noise
from sumi_refiner.geometry.resampling import resample
from sumi_refiner.geometry.surface import as_coordinates, transform
from sumi_refiner.geometry.survey import (
    COINCIDENT,
    PREDICTED_NODES,
    Patches,
    Survey,
    mapped,
    maps_of,
    survey,
)
from sumi_refiner.geometry.symmetry import VIEWS
from sumi_refiner.geometry.vectors import along
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.nn.host_features import HostFeatures
from sumi_refiner.nn.nodes import NodeNetwork, Verdict
from sumi_refiner.nn.points import PointNetwork
from sumi_refiner.ops.clouds import Batch, gather_columns, real_rows
from sumi_refiner.ops.fusion import fused, row_count, row_numbers, total, within
from sumi_refiner.schedulers import SEVERITIES, Scheduler, slight_noise_scheduler
from sumi_refiner.variants.base import Inputs, Sizes, Variant

NOISE = 0.2  # At t = T - 1, in point spacings.
# The errors, in point spacings, of a cloud that is right and of one that starts at t = T - 1.
LEAST_ERROR, GREAT_ERROR = 0.6, 3.0
# The log-weight of every new point in an untrained refiner. Outside training, one so small is never drawn.
UNLIKELY = -5.0
# In the loss, a distance of this many times the mean costs double, so that CD-L2 improves too.
FAR = 32
UNCHANGED = 1 + 1.3 / FAR  # The loss of a cloud that is left alone, about.
# A cloud is left alone if refining is more likely than this to harm it.
RISK = 0.2
# How much farther than a point spacing a noisy scan may lie from a right cloud, on average, in survey units.
SCAN_TOLERANCE = 0.3
# Of the gap that a point would leave, its neighbours would close some. This much would last.
LASTING_SHARE = 0.9


class Drawn(NamedTuple):
    """The resampled cloud y, with a row for each of the survey's prediction.

    Attributes:
        points: (B, 3, N).
        moving: (B, N), false for measured points and padding.
        replaced: (B, N), the rows that were given to another point.
        measured: (B, N), the row of the caller's scan that a row was given to, or -1.
        mirror: (B, N), the view in which it looks for the scan's image.
        log_weights: (B, N), of the candidate that was drawn.
        context: (B, N, width / 2).
    """

    points: Tensor
    moving: Tensor
    replaced: Tensor
    measured: Tensor
    mirror: Tensor
    log_weights: Tensor
    context: Tensor


class State(NamedTuple):
    """The caller's clouds, what is known of them, and the latest x0 (B, N, 3)."""

    prediction: Tensor
    partial: Tensor
    survey: Survey
    drawn: Drawn
    log_error: Tensor
    sure_gain: Tensor
    x_0: Tensor

    @property
    def severity(self) -> Tensor:
        """(B,) which of the `SEVERITIES` first timesteps suits each cloud."""
        return _severity(self.log_error.detach())

    def placed(self, offsets: Tensor) -> Tensor:
        """The (B, 3, N) points, in the survey's frame, at (B, N, 3) `offsets` from y."""
        return _placed(self.drawn.points, offsets, self.drawn.moving, self.survey.spacing)


class Universal(Variant[State]):
    WIDTH = 96
    UPSAMPLES = False
    COMES_TRAINED = True
    harm_weight = 2.0  # How much more a cloud that it made worse counts in the loss.

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        half = sizes.width // 2
        self.nodes, self.head = NodeNetwork(sizes.width), PointNetwork(half)
        # By whether a point is a further copy, is mirrored, and is of the scan.
        self.to_context, self.origin = nn.Linear(half, half), nn.Embedding(8, half)
        nn.init.zeros_(self.origin.weight)
        host_widths = sizes.keypoint_dim, sizes.symmetry_dim, sizes.coarse_dim
        self.host = HostFeatures(sizes.width, *host_widths) if any(host_widths) else None

    @staticmethod
    def default_scheduler(timesteps: int) -> Scheduler:
        return slight_noise_scheduler(timesteps, NOISE)

    def prepare(self, inputs: Inputs, steps: int) -> State:
        if not isinstance(inputs.partial, Batch):
            raise ValueError("the universal refiner needs the scan: pass partial=")
        prediction = inputs.coarse if inputs.initial is None else as_coordinates(inputs.initial)
        partial = inputs.partial.points.detach()
        known = survey(prediction.detach(), partial.to(prediction.dtype), inputs.partial.lengths)
        features = inputs.keypoint_features, inputs.symmetry_features, inputs.coarse_features
        if self.host is None or all(rows is None for rows in features):
            verdict = self.nodes(known)
        else:
            extra, moves = self.host(known, inputs.coarse.detach(), *features)
            verdict = self.nodes(known, extra)
            verdict = verdict._replace(moves=verdict.moves + moves)
        no_offset = torch.zeros_like(known.prediction.points)
        return State(
            prediction,
            partial,
            known,
            self._draw(known, verdict),
            verdict.log_error,
            verdict.sure_gain,
            no_offset,
        )

    def step(self, state: State, x_t: Tensor | None, time: Tensor | None) -> tuple[Tensor, State]:
        if x_t is None or time is None:
            x_t, time = state.x_0, torch.zeros_like(state.log_error)
        drawn = state.drawn
        x_0 = x_t + self.head(
            state.survey, drawn.context, drawn.mirror, state.placed(x_t), state.x_0 - x_t, time
        )
        return x_0, state._replace(x_0=x_0)

    def sample(self, state: State, sampler: Sampler) -> State:
        return sampler.reverse(self.step, state, state.x_0, severity=state.severity)

    def points(self, state: State) -> Tensor:
        known, drawn = state.survey, state.drawn
        before, rows, _ = known.prediction
        result = _in_callers_frame(
            state.placed(state.x_0),
            before,
            rows,
            drawn.moving,
            drawn.replaced,
            drawn.measured,
            state.prediction,
            state.partial,
            known.frame.axes,
            known.frame.scale,
        )
        result = torch.zeros_like(result).scatter_(1, rows[..., None].expand_as(result), result)
        if self.training:
            return result
        may_gain = _may_gain(known.scan_gaps, known.scan.lengths, known.spacing, state.sure_gain.detach())
        return result.where(may_gain[:, None, None], state.prediction)

    def _draw(self, known: Survey, verdict: Verdict) -> Drawn:
        """Choose N of the points of the prediction and the scan in every view, and make their first move."""
        with torch.no_grad():
            expected = _expected_copies(
                verdict.log_weights,
                known.owners,
                known.real_candidates,
                known.free,
                known.scan_gaps,
                all_may=self.training,
            )
            source, first = resample(expected.flatten(1), known.free)
        row, node, view, mirror, origin, moving, replaced, measured = _traced_back(
            source, first, known.free, known.owners, known.scan.rows, verdict.mirror
        )
        decided = torch.cat([verdict.moves, verdict.shaping, verdict.log_weights], dim=2)
        sources = known.prediction.points, known.nodes, known.scan_patches
        jitter = fixed_noise(1, known.prediction.points)[0]
        points, log_weights = _moved(
            ops.gather_rows(decided, node), jitter, row, node, view, first, moving, *sources, known.views
        )
        context = _context(
            self.to_context(verdict.features).flatten(1, 2), self.origin.weight[None], node, mirror, origin
        )
        return Drawn(points, moving, replaced, measured, mirror, log_weights, context)

    def loss(self, state: State, points: Tensor, target: Tensor) -> Tensor:
        """CD-L1 after over CD-L1 before, so that weak hosts do not drown strong ones."""
        known, free = state.survey, state.survey.free
        predicted, _, lengths = known.prediction
        target = known.frame.enter(target.to(known.frame.centre.dtype)).float()
        with torch.no_grad():
            before = chamfer_l1(predicted, target, prediction_lengths=lengths).maximum(0.1 * known.spacing)
        ratio, harm = _relative_chamfer(state.placed(state.x_0).mT.contiguous(), lengths, target, before)

        # Drawing more of one point draws less of the others, so what counts is harm above the average.
        harm = harm - (harm * free).sum(dim=1, keepdim=True) / free.sum(dim=1, keepdim=True).clamp(min=1)
        trained = ratio + (harm * free * state.drawn.log_weights).sum(dim=1)
        emphasis = 1 + (self.harm_weight - 1) * (ratio > UNCHANGED)
        estimate = (state.log_error - (before / known.spacing).log()).square()
        surprise = 1 - ratio.detach() / UNCHANGED - state.sure_gain
        caution = surprise * (RISK - (surprise < 0).float())  # The pinball loss of a quantile.
        return ratio.detach() + emphasis * (trained - trained.detach()) + 0.02 * estimate + 0.2 * caution


@fused("b -> b")
def _severity(log_error: Tensor) -> Tensor:
    share = (log_error.exp() - LEAST_ERROR) / (GREAT_ERROR - LEAST_ERROR)
    return (share.nan_to_num(0) * SEVERITIES).clamp(0, SEVERITIES - 1).long()


@fused("b.n, bn., bn, b -> b.n")
def _placed(points: Tensor, offsets: Tensor, moving: Tensor, spacing: Tensor) -> Tensor:
    return points + offsets.mT * (moving * spacing[:, None])[:, None]


def _with_prior(log_weights: Tensor, node: Tensor, view: Tensor) -> Tensor:
    return log_weights + UNLIKELY * ((view > 0) | (node >= PREDICTED_NODES))


@fused("bm., bn, bn, bm, bm -> b.n")
def _expected_copies(
    log_weights: Tensor, owners: Tensor, real: Tensor, free: Tensor, scan_gaps: Tensor, *, all_may: bool
) -> Tensor:
    """(B, V, N + P), in proportion, for the prediction and the scan. Unless `all_may`, none is unlikely."""
    rows, count = row_numbers(owners, 1).expand_as(owners), row_count(free, 1)
    view = torch.arange(VIEWS, device=owners.device)[:, None]
    log_weights = _with_prior(gather_columns(log_weights, owners), owners[:, None], view)
    # As it is, a point needs no drawing if it is in the prediction for good.
    absent = scan_gaps.gather(1, (rows - count).clamp(min=0)) > COINCIDENT
    wanted = free.gather(1, rows.clamp(max=count - 1)).where(rows < count, absent)
    possible = (real[:, None] > 0) & (wanted[:, None] | (view > 0))
    return log_weights.exp() * (possible if all_may else possible & (log_weights > UNLIKELY))


@fused("bn, bn, bn, bm, bm, bm -> bn, bn, bn, bn, bn, bn, bn, bn")
def _traced_back(
    source: Tensor, first: Tensor, free: Tensor, owners: Tensor, scan_rows: Tensor, mirrors: Tensor
) -> tuple[Tensor, ...]:
    """Each drawn candidate's row of the N + P, node, view, mirror and origin, and the flags of `Drawn`."""
    count, sources = row_count(free, 1), row_count(owners, 1)
    view, row = source // sources, source % sources
    node, from_scan = owners.gather(1, row), row >= count
    measured = from_scan & first & (view == 0)
    return (
        row,
        node,
        view,
        view.where(view > 0, mirrors.gather(1, node)),
        ~first + 2 * (view > 0) + 4 * from_scan,
        free & ~measured,
        source != row_numbers(source, 1),
        scan_rows.gather(1, (row - count).clamp(min=0)).where(measured, -1),
    )


@fused("bn., bn., bn, bn, bn, bn, bn, bm., bm., bm., b... -> b.n, bn")
def _moved(
    decided: Tensor,
    jitter: Tensor,
    row: Tensor,
    node: Tensor,
    view: Tensor,
    first: Tensor,
    moving: Tensor,
    predicted: Tensor,
    nodes: Tensor,
    scan_patches: Tensor,
    views: Tensor,
) -> tuple[Tensor, Tensor]:
    """The drawn points (B, 3, N) after the move that their nodes `decided`, and their log-weights."""
    count = row_count(predicted, 1)
    from_scan = (row >= count)[:, None]
    of_scan, of_node = Patches.at(scan_patches, (row - count).clamp(min=0)), Patches.at(nodes, node)
    of_node = of_node._replace(point=gather_columns(predicted, row.clamp(max=count - 1)))
    points, normal, centroid, radius = (a.where(from_scan, b) for a, b in zip(of_scan, of_node, strict=True))

    move, flatten, draw_in, scatter, log_weights = decided.mT.contiguous().split([3, 1, 1, 1, VIEWS], dim=1)
    inwards = centroid - points
    move = (move + flatten * along(normal, inwards) + draw_in * inwards) * ~from_scan
    # Copies of one point start apart, along the surface.
    jitter = (jitter.mT - along(normal, jitter.mT)) * (radius * (scatter - 1).sigmoid() * ~first[:, None])
    in_view = view[:, None] == torch.arange(VIEWS, device=view.device)[:, None]
    return (
        mapped(points + (move + jitter) * moving[:, None], maps_of(views, view)),
        _with_prior(log_weights.where(in_view, 0).sum(dim=1), node, view),
    )


@fused("bmn, .mn, bs, bs, bs -> bsn")
def _context(by_pair: Tensor, by_origin: Tensor, node: Tensor, mirror: Tensor, origin: Tensor) -> Tensor:
    of_origin = by_origin[0].index_select(0, origin.flatten()).unflatten(0, origin.shape)
    return ops.gather_rows(by_pair, node * VIEWS + mirror) + of_origin


@fused("b.n, bn., bn, bn, bn, bn, bm., bm., b.., b.. -> bn.")
def _in_callers_frame(
    after: Tensor,
    before: Tensor,
    rows: Tensor,
    moving: Tensor,
    replaced: Tensor,
    measured: Tensor,
    prediction: Tensor,
    partial: Tensor,
    axes: Any,
    scale: Tensor,
) -> Tensor:
    """Moves are added to the caller's own numbers, so that a point which stays does so exactly."""
    moves = (after.mT - before).where((moving | replaced)[..., None], 0)
    own = ops.gather_rows(prediction, rows)
    own = own.where(~replaced[..., None], own.detach())
    moved = own + transform(moves.to(own.dtype), axes.mT) * scale
    return moved.where(measured[..., None] < 0, ops.gather_rows(partial, measured.clamp(min=0)).to(own.dtype))


@fused("bn, b, b, b -> b")
def _may_gain(scan_gaps: Tensor, lengths: Tensor, spacing: Tensor, sure_gain: Tensor) -> Tensor:
    """(B,) false for the clouds to leave alone. One that misses its scan is wrong, however right it looks."""
    gap = total(scan_gaps.where(within(scan_gaps, lengths), 0), 1)[:, 0] / lengths
    return (sure_gain >= 0) | ((gap > spacing + SCAN_TOLERANCE) & (sure_gain < 0))


def _relative_chamfer(points: Tensor, lengths: Tensor, target: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    """The (B,) distance of (B, N, 3) points from `target` in `unit`s, and (B, N) what each adds to it."""

    def cost(distances: Tensor) -> Tensor:
        relative = distances / unit[:, None]
        return relative * (1 + relative / FAR)

    gaps, servers = ops.knn(target, points, 2, point_lengths=lengths)
    uncovered, fallback, server = cost(gaps[..., 0]), cost(gaps[..., 1]), servers[..., 0]
    # Where the truth contains the scan, only the measured point itself may score by that. Piling others on it
    # would lower the distance, and be no better a shape.
    exact = gaps[..., 0] <= COINCIDENT
    counted = real_rows(points, lengths) & (
        server.new_zeros(points.shape[:2]).scatter_add(1, server, exact.long()) == 0
    )
    nearest = ops.knn_indices(points, target.where(~exact[..., None], torch.nan), 1)[..., 0]
    strays = (ops.gather_rows(target, nearest) - points).square().sum(dim=2).add(1e-12).sqrt()
    strays = cost(strays) * counted / lengths[:, None]
    with torch.no_grad():
        saved = torch.zeros_like(strays).scatter_add(1, server, fallback - uncovered) / target.shape[1]
        harm = (strays - LASTING_SHARE * saved) / 2
    return (strays.sum(dim=1) + uncovered.mean(dim=1)) / 2, harm
