"""The default denoiser: global fusion runs once, and x_t enters late, by attention to nearby points."""

from __future__ import annotations  # torch 2.4 cannot compile an inner function's `A | None`.

from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor, nn

from sumi_refiner import ops
from sumi_refiner.geometry.frame import bounds
from sumi_refiner.geometry.mirrors import VIEWS, Mirrored, claimed_cells, mirror_to_fit, nearest_planes
from sumi_refiner.geometry.surface import Planes, fit_planes, measure_surface, neighbour_offsets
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
from sumi_refiner.nn.denoiser import Conditions, Prediction
from sumi_refiner.nn.fusion import host_projection
from sumi_refiner.nn.local import (
    CELL_FEATURES,
    PLANE_FEATURES,
    NeighbourAttention,
    describe_cells,
    describe_planes,
)

HEADS = 2
ANCHORS = 128
NOISY_NEIGHBOURS = 8
# The first and last steps move in full. Any between them share this much of a move: their x_t lags behind the
# prediction, so they are less sure.
MIDDLE_SHARE = 0.5


class LocalDenoiser(nn.Module):
    """Moves each fine point by what it finds nearby: x_t, the scan, and the scan's three mirror images."""

    RADIUS = 6.0  # A unit of length is then about the distance between neighbouring fine points.
    PLANES = VIEWS

    def __init__(
        self,
        width: int,
        split: int,
        keypoint_dim: int | None,
        symmetry_dim: int | None,
        coarse_dim: int | None,
        noisy: bool,
    ) -> None:
        super().__init__()
        self.split = split
        self.coarse_projection = host_projection(coarse_dim, width)
        self.keypoint_projection = host_projection(keypoint_dim, width)
        self.symmetry_projection = host_projection(symmetry_dim, width)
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

    def forward(
        self, conditions: Conditions, steps: int
    ) -> tuple[Tensor, Callable[[Tensor | None, Tensor | None], Prediction]]:
        """Do the work that no step repeats. Return the first prediction, and the step.

        The step maps x_t (B, M, 3) and t / T (B,), both None when T is 0, to a prediction. It carries its
        points and their features on to the next of its `steps` calls.
        """
        coarse, start = conditions.coarse, conditions.start
        mirrored = mirror_to_fit(conditions.surface or measure_surface(coarse), start.detach())
        fused = self._fuse(conditions, mirrored)
        features = rearrange(self.expand(fused), "b n (split c) -> b (n split) c", split=self.split)
        points = start + self.first_head(fused).reshape_as(start)
        parents = coarse.detach().repeat_interleave(self.split, dim=1)
        taken = 0

        def predict(x_t: Tensor | None, time: Tensor | None) -> Prediction:
            nonlocal points, features, taken
            seen, pulls, normals = self._look_around(points, features, mirrored, x_t)
            updated = features + self.read(torch.cat([(points.detach() - parents).mT, *seen], dim=1).mT, time)
            updated = self.update(updated + self.summary(updated.relu().mean(dim=1, keepdim=True)))
            output = self.head(updated, time).mT.to(points.dtype).contiguous()
            # Landing exactly on a plane is a gate near 1, which is easier to learn than the vector itself.
            move = output[:, :3] + (output[:, 3:, None] * pulls).sum(dim=1)
            taken += 1
            if taken in (1, steps):
                points, features = points + move.mT, updated
            else:
                points = points + move.mT * (MIDDLE_SHARE / (steps - 2))
            return Prediction(points, updated, normals)

        return points, predict

    def _look_around(
        self, points: Tensor, features: Tensor, mirrored: Mirrored, x_t: Tensor | None
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """What lies near (B, M, 3) points: features (B, *, M), moves (B, *, 3, M) and the scan's normals."""
        # Landing on a plane undoes any earlier move across it, and the gradient has to know that.
        planes, cells = nearest_planes(points, mirrored), claimed_cells(points, mirrored)
        seen, pulls, scan_normals = [describe_cells(cells)], [cells.pull], planes.normals
        if x_t is not None:
            offsets = neighbour_offsets(points.detach(), x_t, NOISY_NEIGHBOURS)
            own = Planes(offsets[:, :, 0], *fit_planes(offsets))
            planes = Planes(*(torch.cat([a, b[:, None]], dim=1) for a, b in zip(planes, own, strict=True)))
            attended = self.noisy_attention(features, offsets)
            seen.append(attended.flatten(1, 2))
            pulls.append(attended[:, :, :3])
        description, towards = describe_planes(planes)
        return [*seen, description], torch.cat([*pulls, towards], dim=1), scan_normals

    def _fuse(self, conditions: Conditions, mirrored: Mirrored) -> Tensor:
        """Encode the coarse points and fuse them with F_k and F_s, to (B, N, width), in time linear in N."""
        coarse = conditions.coarse
        anchors = ops.farthest_points(coarse, min(ANCHORS, coarse.shape[1]))
        with torch.no_grad(), torch.autocast(coarse.device.type, enabled=False):
            distances = torch.cdist(coarse, ops.gather_rows(coarse, anchors))
        scope = Scope(anchors, torch.stack([distances * -1.0, distances * -0.1], dim=1))

        extra = self.coarse_planes(describe_planes(nearest_planes(coarse.detach(), mirrored))[0].mT)
        if self.coarse_projection:
            extra = extra + self.coarse_projection(conditions.coarse_features)
        low, high = bounds(mirrored.surface.points)
        in_scan_box = (2 * coarse - low - high) / (high - low + 1)
        encoded = self.coarse_encoder(
            torch.cat([coarse / (1.5 * self.RADIUS), in_scan_box], dim=2), extra, scope
        )

        projections = self.keypoint_projection, self.symmetry_projection
        given = conditions.keypoint_features, conditions.symmetry_features
        guides = [project(rows) for project, rows in zip(projections, given, strict=True) if project]
        return self.fused_norm(self.fusion(encoded, torch.cat(guides, dim=1) if guides else None, scope))
