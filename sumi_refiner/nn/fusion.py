"""Fusion with the host's keypoint and symmetry features (Eq. 5)."""

import torch
from torch import Tensor, nn

from sumi_refiner.nn.attention import FusionBlock, Linear

Guides = tuple[Tensor | None, Tensor | None]


def host_projection(host_width: int | None, width: int) -> nn.Module | None:
    """Bring a host's features, of any scale, to the refiner's width. None if the host has none."""
    return None if host_width is None else nn.Sequential(Linear(host_width, width), nn.LayerNorm(width))


class GuidedFusion(nn.Module):
    """F = S(C(features, F_k)) . S(C(features, F_s)), then a last fusion block of F with itself.

    A branch whose host features are missing attends to its own input.
    """

    def __init__(self, width: int, heads: int, keypoint_dim: int | None, symmetry_dim: int | None) -> None:
        super().__init__()
        self.keypoint_projection = host_projection(keypoint_dim, width)
        self.symmetry_projection = host_projection(symmetry_dim, width)
        self.keypoint_fusion = FusionBlock(width, heads)
        self.symmetry_fusion = FusionBlock(width, heads)
        self.final_fusion = FusionBlock(2 * width, heads)
        self.norm = nn.LayerNorm(2 * width)

    def project(self, keypoint_features: Tensor | None, symmetry_features: Tensor | None) -> Guides:
        """F_k and F_s at the refiner's width. They do not depend on x_t, so this runs once."""
        return (
            self.keypoint_projection(keypoint_features) if self.keypoint_projection else None,
            self.symmetry_projection(symmetry_features) if self.symmetry_projection else None,
        )

    def forward(self, features: Tensor, guides: Guides) -> Tensor:
        """(B, N, width) -> (B, N, 2 * width)."""
        with_keypoints = self.keypoint_fusion(features, guides[0])
        with_symmetry = self.symmetry_fusion(features, guides[1])
        return self.norm(self.final_fusion(torch.cat([with_keypoints, with_symmetry], dim=2)))
