"""The default denoiser: global fusion runs once, and x_t enters late, by attention to nearby points."""

from __future__ import annotations  # torch 2.4 cannot compile an inner function's `A | None`.

from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor, nn

from sumi_refiner import ops
from sumi_refiner.nn.attention import FeedForward, Linear, PointEncoder, Scope, zero_linear
from sumi_refiner.nn.denoiser import Conditions, Prediction
from sumi_refiner.nn.frame import bounds, heading_axes
from sumi_refiner.nn.fusion import GuidedFusion, host_projection
from sumi_refiner.nn.local import PLANE_FEATURES, NeighbourAttention, describe_planes
from sumi_refiner.nn.surface import (
    Planes,
    Surface,
    fit_planes,
    measure_surface,
    mirrors,
    nearest_planes,
    neighbour_offsets,
    transform,
)

HEADS = 2
ANCHORS = 128
NOISY_NEIGHBOURS = 8
# A prediction that reaches less than this past the scan is taken to end where the scan does.
SCAN_MARGIN = 0.8


class LocalDenoiser(nn.Module):
    """Moves each fine point by what it finds nearby: x_t, the scan, and the scan's three mirror images."""

    RADIUS = 8.0  # A unit of length is then about the distance between neighbouring fine points.
    PLANES = 4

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
        self.coarse_planes = Linear(self.PLANES * PLANE_FEATURES, width)
        self.coarse_encoder = PointEncoder(6, width, HEADS)
        self.guided_fusion = GuidedFusion(width, HEADS, keypoint_dim, symmetry_dim)
        self.expand = nn.Linear(2 * width, split * width)
        self.first_head = zero_linear(2 * width, split * 3)

        planes, heads = self.PLANES + noisy, NeighbourAttention.HEADS * noisy
        if noisy:
            self.noisy_attention = NeighbourAttention(width)
        self.read = Linear(planes * PLANE_FEATURES + 4 * heads + 3 + noisy, width)
        self.update = nn.Sequential(FeedForward(width), FeedForward(width), nn.LayerNorm(width))
        self.head = zero_linear(width, 3 + 2 * planes + heads)

    def forward(
        self, conditions: Conditions, rate: float
    ) -> tuple[Tensor, Callable[[Tensor | None, Tensor | None], Prediction]]:
        """Do the work that no step repeats. Return the first prediction, and the step.

        The step maps x_t (B, M, 3) and t / T (B,), both None when T is 0, to a prediction. It carries its
        points and their features on to the next call, and goes `rate` of the way that it finds.
        """
        coarse = conditions.coarse
        surface = conditions.surface or measure_surface(coarse)
        heading = heading_axes(surface)
        reflections, centre = mirrors(heading), _mirror_centre(surface, conditions.start.detach(), heading)

        fused = self._fuse(conditions, surface, nearest_planes(coarse.detach(), surface, reflections, centre))
        features = rearrange(self.expand(fused), "b n (split c) -> b (n split) c", split=self.split)
        points = conditions.start + self.first_head(fused).reshape_as(conditions.start)
        parents = coarse.detach().repeat_interleave(self.split, dim=1)

        def predict(x_t: Tensor | None, time: Tensor | None) -> Prediction:
            nonlocal points, features
            here = points.detach()
            # Landing on a plane undoes any earlier move across it, and the gradient has to know that.
            planes = nearest_planes(points, surface, reflections, centre)
            seen, pulls = [(here - parents).mT], []
            if x_t is not None and time is not None:
                offsets = neighbour_offsets(here, x_t, NOISY_NEIGHBOURS)
                to_centroid, normals = fit_planes(offsets)
                own = Planes(offsets[:, :, 0], to_centroid, normals)
                planes = Planes(
                    *(torch.cat([a, b[:, None]], dim=1) for a, b in zip(planes, own, strict=True))
                )
                attended = self.noisy_attention(features, offsets)
                seen += [attended.flatten(1, 2), time[:, None, None].expand(-1, 1, here.shape[1])]
                pulls.append(attended[:, :, :3])
            description, towards = describe_planes(planes)

            updated = self.update(features + self.read(torch.cat([*seen, description], dim=1).mT))
            output = self.head(updated).mT.to(points.dtype).contiguous()
            # Landing exactly on a plane is a gate near 1, which is easier to learn than the vector itself.
            move = output[:, :3] + (output[:, 3:, None] * torch.cat([towards, *pulls], dim=1)).sum(dim=1)
            points = points + rate * move.mT
            features = updated if rate == 1 else features + rate * (updated - features)
            return Prediction(points, updated, planes.normals[:, : self.PLANES])

        return points, predict

    def _fuse(self, conditions: Conditions, surface: Surface, planes: Planes) -> Tensor:
        """Encode the coarse points and apply Eq. 5, to (B, N, 2 * width), at a cost linear in N."""
        coarse = conditions.coarse
        anchors = ops.farthest_points(coarse, min(ANCHORS, coarse.shape[1]))
        with torch.no_grad(), torch.autocast(coarse.device.type, enabled=False):
            distances = torch.cdist(coarse, ops.gather_rows(coarse, anchors))
        scope = Scope(anchors, torch.stack([distances * -1.0, distances * -0.1], dim=1))

        extra = self.coarse_planes(describe_planes(planes)[0].mT)
        if self.coarse_projection:
            extra = extra + self.coarse_projection(conditions.coarse_features)
        low, high = bounds(surface.points)
        in_scan_box = (2 * coarse - low - high) / (high - low + 1)
        encoded = self.coarse_encoder(
            torch.cat([coarse / (1.5 * self.RADIUS), in_scan_box], dim=2), extra, scope
        )
        guides = self.guided_fusion.project(conditions.keypoint_features, conditions.symmetry_features)
        return self.guided_fusion(encoded, guides, scope)


def _mirror_centre(surface: Surface, prediction: Tensor, heading: Tensor) -> Tensor:
    """The (B, 1, 3) middle of the whole object. The scan's own edges are exact, so they win near ties."""
    low, high = bounds(transform(surface.points, heading))
    predicted_low, predicted_high = bounds(transform(prediction, heading))
    below, above = low - predicted_low, predicted_high - high
    low = low - below * (below / SCAN_MARGIN - 1).clamp(0, 1)
    high = high + above * (above / SCAN_MARGIN - 1).clamp(0, 1)
    return transform((low + high) / 2, heading.mT)
