"""LSTNet (Yan et al., 2025): the coarse shape as the scan's keypoints and their learned mirror images."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sumi_refiner import ops
from sumi_refiner.geometry.frame import bounds
from sumi_refiner.geometry.mirrors import mirror, nearest_planes
from sumi_refiner.geometry.surface import Planes, Surface, normal_products
from sumi_refiner.nn.attention import (
    AttentionLayer,
    Linear,
    PointEncoder,
    PositionEmbedding,
    Scope,
    mlp,
    zero_linear,
)
from sumi_refiner.nn.local import PLANE_FEATURES, describe_planes

HEADS = 8
IMAGES = 3
PATCH_POINTS = 16
PATCH_WIDTH = 64
SPACING = 0.05  # Between the fine points of a shape of unit size.


class CoarseShape(NamedTuple):
    """P_c (B, 4 * K, 3), F_k with a row for each keypoint, and F_s with one for each anchor."""

    points: Tensor
    keypoint_features: Tensor
    symmetry_features: Tensor


class LSTNet(nn.Module):
    """Maps each keypoint into the unseen part by three affine transforms of its own.

    The transforms start as the two upright mirrors and the point reflection through the scan's middle,
    which is already a fair guess for a scan that is square to the axes.

    Attention reads only the first `anchors` keypoints, which are evenly spread, or all if that is None.
    """

    def __init__(
        self, keypoints: int, width: int, depth: int, symmetry_width: int, anchors: int | None
    ) -> None:
        super().__init__()
        self.keypoints, self.anchors = keypoints, anchors
        self.patch_encoder = mlp(9, PATCH_WIDTH, PATCH_WIDTH)
        self.read = Linear(PATCH_WIDTH + 4 * PLANE_FEATURES, width)
        self.position = PositionEmbedding(9, width)
        self.layers = nn.ModuleList(AttentionLayer(width, HEADS) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.affine = zero_linear(width, IMAGES * 12)
        self.symmetry_encoder = PointEncoder(3 * IMAGES, symmetry_width, 2)

    def forward(self, surface: Surface) -> CoarseShape:
        """Complete a surface of about unit size. The images come first in the result, then the keypoints."""
        rows = torch.arange(self.keypoints, device=surface.lengths.device) % surface.lengths[:, None]
        keypoints = ops.gather_rows(surface.points, rows)
        low, high = bounds(surface.points)
        middle, size = (low + high) / 2, high - low
        centred = keypoints - middle
        x, y, z = centred.unbind(dim=2)
        images = torch.stack([-x, y, z, x, y, -z, -x, -y, -z], dim=2).unflatten(2, (IMAGES, 3))

        place = torch.cat([2 * keypoints, 2 * centred / (size + SPACING), size.expand_as(centred)], dim=2)
        features = self.position(place) + self.read(self._describe(keypoints, surface, middle))
        scope = Scope(bias=_nearness_bias(centred, images, centred[:, : self.anchors]))
        if self.anchors is not None and self.anchors < self.keypoints:
            scope = scope._replace(anchors=rows[:, : self.anchors])
        for layer in self.layers:
            features = layer(features, scope=scope)
        features = self.norm(features)

        images = images + affine_moves(centred, self.affine(features)) + middle[:, None]
        points = torch.cat([images.transpose(1, 2).flatten(1, 2), keypoints], dim=1)
        return CoarseShape(points, features, self.symmetry_encoder(2 * images[:, : self.anchors].flatten(2)))

    def _describe(self, keypoints: Tensor, surface: Surface, middle: Tensor) -> Tensor:
        """The patch around each keypoint, and how well each mirror image of the scan fits there."""
        patch = ops.knn_indices(keypoints, surface.points, PATCH_POINTS, point_lengths=surface.lengths).mT
        offsets = (ops.gather_rows(surface.points, patch) - keypoints[:, None]) / SPACING
        normals = ops.gather_rows(normal_products(surface.normals.mT).mT, patch)
        patches = self.patch_encoder(torch.cat([offsets, normals], dim=3)).mean(dim=1)

        axes = torch.eye(3, dtype=middle.dtype, device=middle.device).expand(len(middle), 3, 3)
        to_point, to_centroid, normals = nearest_planes(keypoints, mirror(surface, axes, middle))
        description, _ = describe_planes(Planes(to_point / SPACING, to_centroid / SPACING, normals))
        return torch.cat([patches, description.mT.to(patches.dtype)], dim=2)


def affine_moves(keypoints: Tensor, output: Tensor) -> Tensor:
    """The (..., K, IMAGES, 3) moves of (..., K, 3) keypoints by a layer's `output` (..., K, IMAGES * 12)."""
    affine = 0.1 * output.to(keypoints.dtype).unflatten(-1, (IMAGES, 4, 3))
    return (keypoints[..., None, :, None] * affine[..., :3, :]).sum(dim=-2) + affine[..., 3, :]


def _nearness_bias(keypoints: Tensor, images: Tensor, anchors: Tensor) -> Tensor:
    """(B, HEADS, K, A): heads that look around a keypoint at four scales, around its images, or anywhere."""
    sources = torch.cat([keypoints[:, None], images.transpose(1, 2)], dim=1)
    with torch.autocast(keypoints.device.type, enabled=False):
        distances = torch.cdist(sources, anchors[:, None])
    near = distances[:, :1]
    return torch.cat([-24 * near, -12 * near, -6 * near, -2 * near, -10 * distances[:, 1:], 0 * near], dim=1)
