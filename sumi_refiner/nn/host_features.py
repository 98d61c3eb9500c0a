"""How the universal refiner reads a host's features. It starts at zero, so it can join trained weights."""

import torch
from torch import Tensor, nn

from sumi_refiner import ops
from sumi_refiner.geometry.surface import transform
from sumi_refiner.geometry.survey import RADIUS, Survey
from sumi_refiner.nn.attention import AttentionLayer, PositionEmbedding, zero_linear
from sumi_refiner.nn.fusion import host_projection


class HostFeatures(nn.Module):
    """Each node takes the features of its nearest coarse point, and attends to F_k and F_s.

    A host's features depend on the pose, so this part alone sees coordinates, along the caller's axes.
    """

    def __init__(
        self, width: int, keypoint_dim: int | None, symmetry_dim: int | None, coarse_dim: int | None
    ):
        super().__init__()
        self.keypoint_projection = host_projection(keypoint_dim, width)
        self.symmetry_projection = host_projection(symmetry_dim, width)
        self.coarse_projection = host_projection(coarse_dim, width)
        self.position = PositionEmbedding(6, width)
        self.attention = AttentionLayer(width, 2) if keypoint_dim or symmetry_dim else None
        self.output = zero_linear(width, width + 3)

    def forward(
        self,
        survey: Survey,
        coarse: Tensor,
        keypoint_features: Tensor | None,
        symmetry_features: Tensor | None,
        coarse_features: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Features (B, NODES, width) to add to the nodes', and moves (B, NODES, 3) to add to theirs."""
        places, coarse = survey.nodes[..., :3].contiguous(), survey.frame.enter(coarse).float()
        axes = survey.frame.axes.float()  # type: ignore[union-attr]
        parents = ops.knn_indices(places, coarse, 1)[..., 0]
        vectors = places / 2, places - ops.gather_rows(coarse, parents)
        features = self.position(torch.cat([transform(each, axes.mT) for each in vectors], dim=2) / RADIUS)
        if self.coarse_projection:
            features = features + ops.gather_rows(self.coarse_projection(coarse_features), parents)
        if self.attention:
            given = (
                (self.keypoint_projection, keypoint_features),
                (self.symmetry_projection, symmetry_features),
            )
            features = self.attention(features, torch.cat([project(f) for project, f in given if project], 1))
        extra, moves = self.output(features).tensor_split([-3], dim=2)
        return extra, transform(moves.float(), axes) / 4
