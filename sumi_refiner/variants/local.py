"""Upsampling from a host's features: global fusion runs once, and x_t enters late, from nearby points.

With E an encoder, C cross-attention, S self-attention and P_c the coarse points, once:

    F = S(C(E(P_c), [F_k, F_s]))            p = P_c + head(F)       h = expand(F)

Then at each step, with v_j the vectors from p to what is near it (the scan, its three mirror images and x_t):

    h <- update(h + read_t(v))              offset, gates = head_t(h)
    p <- p + offset + sum_j gates_j v_j     x0 = p

The first x_t is p, slightly noised. Training unrolls the same loop, so x_t is of the same kind in both.
"""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from sumi_refiner import ops
from sumi_refiner.diffusion import Sampler
from sumi_refiner.geometry.frame import Frame, bounds
from sumi_refiner.geometry.mirrors import (
    CLAIMED_POINTS,
    VIEWS,
    Mirrored,
    claimed_cells,
    mirror_to_fit,
    nearest_planes,
)
from sumi_refiner.geometry.surface import (
    SURFACE_POINTS,
    Planes,
    Surface,
    fit_planes,
    measure_surface,
    neighbour_offsets,
)
from sumi_refiner.nn.attention import (
    FusionBlock,
    GatedFeedForward,
    Linear,
    PointEncoder,
    Scope,
    TimedLinear,
    mlp,
    zero_linear,
)
from sumi_refiner.nn.fusion import host_projection
from sumi_refiner.nn.local import (
    CELL_FEATURES,
    PLANE_FEATURES,
    NeighbourAttention,
    describe_cells,
    describe_planes,
)
from sumi_refiner.nn.upsampler import Prediction
from sumi_refiner.ops.fusion import fused
from sumi_refiner.schedulers import Scheduler, slight_noise_scheduler
from sumi_refiner.variants.base import Inputs, Sizes
from sumi_refiner.variants.upsampling import Layout, Upsampling

HEADS = 2
ANCHORS = 128
NOISY_NEIGHBOURS = 8
# The first and last steps move in full. Any between them share this much of a move: their x_t lags behind the
# prediction, so they are less sure.
MIDDLE_SHARE = 0.5
NOISE = 0.05  # At t = T - 1, in the variant's frame.


class State(NamedTuple):
    """The latest `prediction`, the features `h` (B, M, width) that go on, and each point's coarse parent."""

    layout: Layout
    mirrored: Mirrored
    parents: Tensor
    prediction: Prediction
    h: Tensor
    steps_taken: int
    steps: int


class Local(Upsampling[State]):
    WIDTH = 64
    RADIUS = 6.0  # A unit of length is then about the distance between neighbouring fine points.
    TANGENT_PLANES = VIEWS

    def build(self, sizes: Sizes) -> None:
        width, split, noisy = sizes.width, self.split, sizes.noisy
        self.coarse_projection = host_projection(sizes.coarse_dim, width)
        self.keypoint_projection = host_projection(sizes.keypoint_dim, width)
        self.symmetry_projection = host_projection(sizes.symmetry_dim, width)
        self.coarse_planes = Linear(VIEWS * PLANE_FEATURES, width)
        self.coarse_encoder = PointEncoder(6, width, HEADS)
        self.fusion = FusionBlock(width, HEADS)
        self.fused_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, split * width)
        self.first_head = zero_linear(width, split * 3)

        planes, heads = VIEWS + noisy, NeighbourAttention.HEADS * noisy
        if noisy:
            self.noisy_attention = NeighbourAttention(width)
        seen = 3 + VIEWS * CELL_FEATURES + 4 * heads + planes * PLANE_FEATURES
        self.read = TimedLinear(Linear(seen, width), timed=noisy)
        self.summary = nn.Sequential(nn.LayerNorm(width), mlp(width, 2 * width, width))
        self.update = nn.Sequential(GatedFeedForward(width), nn.LayerNorm(width))
        self.head = TimedLinear(zero_linear(width, 3 + VIEWS + heads + 2 * planes), timed=noisy)

    @staticmethod
    def default_scheduler(timesteps: int) -> Scheduler:
        return slight_noise_scheduler(timesteps, NOISE)

    def prepare(self, inputs: Inputs, steps: int) -> State:
        layout = self.lay_out(inputs)
        coarse, start = layout.frame.enter(inputs.coarse), layout.start
        mirrored = mirror_to_fit(_surface(inputs, layout.frame, coarse, start.shape[1]), start.detach())
        fused = self._fuse(coarse, inputs, mirrored)
        h = rearrange(self.expand(fused), "b n (split c) -> b (n split) c", split=self.split)
        points = start + self.first_head(fused).reshape_as(start)
        parents = coarse.detach().repeat_interleave(self.split, dim=1)
        return State(layout, mirrored, parents, Prediction(points, h), h, 0, steps)

    def step(self, state: State, x_t: Tensor | None, time: Tensor | None) -> tuple[Tensor, State]:
        points, taken = state.prediction.points, state.steps_taken + 1
        seen, pulls, normals = self._look_around(points, state.h, state.mirrored, x_t)
        h = state.h + self.read(torch.cat([(points.detach() - state.parents).mT, *seen], dim=1).mT, time)
        h = self.update(h + self.summary(h.relu().mean(dim=1, keepdim=True)))
        move = _move(self.head(h, time).to(points.dtype), pulls)

        in_full = taken in (1, state.steps)
        x_0 = points + (move if in_full else move * (MIDDLE_SHARE / (state.steps - 2)))
        prediction = Prediction(x_0, h, normals)
        return x_0, state._replace(prediction=prediction, h=h if in_full else state.h, steps_taken=taken)

    def sample(self, state: State, sampler: Sampler) -> State:
        return sampler.reverse(self.step, state, state.prediction.points.detach())

    def _look_around(
        self, points: Tensor, features: Tensor, mirrored: Mirrored, x_t: Tensor | None
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """What lies near (B, M, 3) points: features (B, *, M), moves (B, *, 3, M) and the scan's normals."""
        # Landing on a plane undoes any earlier move across it, and the gradient has to know that.
        planes, cells = nearest_planes(points, mirrored), claimed_cells(points, mirrored)
        seen, pulls, scan_normals = [describe_cells(cells)], [cells.pull], planes.normals
        if x_t is not None:
            offsets = neighbour_offsets(points.detach(), x_t.detach(), NOISY_NEIGHBOURS)
            own = Planes(offsets[:, :, 0], *fit_planes(offsets))
            planes = Planes(*(torch.cat([a, b[:, None]], dim=1) for a, b in zip(planes, own, strict=True)))
            attended = self.noisy_attention(features, offsets)
            seen.append(attended.flatten(1, 2))
            pulls.append(attended[:, :, :3])
        description, towards = describe_planes(planes)
        return [*seen, description], torch.cat([*pulls, towards], dim=1), scan_normals

    def _fuse(self, coarse: Tensor, inputs: Inputs, mirrored: Mirrored) -> Tensor:
        """Encode the coarse points and fuse them with F_k and F_s, to (B, N, width), in time linear in N."""
        anchors = ops.farthest_points(coarse, min(ANCHORS, coarse.shape[1]))
        with torch.no_grad(), torch.autocast(coarse.device.type, enabled=False):
            distances = torch.cdist(coarse, ops.gather_rows(coarse, anchors))
        scope = Scope(anchors, torch.stack([distances * -1.0, distances * -0.1], dim=1))

        extra = self.coarse_planes(describe_planes(nearest_planes(coarse.detach(), mirrored))[0].mT)
        if self.coarse_projection:
            extra = extra + self.coarse_projection(inputs.coarse_features)
        low, high = bounds(mirrored.surface.points)
        in_scan_box = (2 * coarse - low - high) / (high - low + 1)
        encoded = self.coarse_encoder(
            torch.cat([coarse / (1.5 * self.RADIUS), in_scan_box], dim=2), extra, scope
        )

        projections = self.keypoint_projection, self.symmetry_projection
        given = inputs.keypoint_features, inputs.symmetry_features
        guides = [project(rows) for project, rows in zip(projections, given, strict=True) if project]
        return self.fused_norm(self.fusion(encoded, torch.cat(guides, dim=1) if guides else None, scope))


@fused("bn., b..n -> bn.")
def _move(decided: Tensor, pulls: Tensor) -> Tensor:
    offset, gates = decided.mT.contiguous().tensor_split([3], dim=1)
    # Landing exactly on a plane is a gate near 1, which is easier to learn than the vector itself.
    return (offset + (gates[:, :, None] * pulls).sum(dim=1)).mT


def _surface(inputs: Inputs, frame: Frame, coarse: Tensor, fine_points: int) -> Surface:
    """The scan in `frame`. Without one, the `coarse` points, which are in it already, take its place."""
    partial = inputs.partial
    if partial is None:
        return measure_surface(coarse)
    if not isinstance(partial, Surface):
        # A few fine points gain little from a finer description of the scan, and it is much of their time.
        count = min(max(fine_points, CLAIMED_POINTS), SURFACE_POINTS)
        partial = measure_surface(partial.points.to(coarse.dtype), partial.lengths, count)
    return frame.enter_surface(partial)
