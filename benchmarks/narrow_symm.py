"""A network with SymmCompletion's design and contracts, narrow enough to train on a CPU.

It has the same stages, attribute names, tensor layouts and loss, so `patch` takes it for that host. Its
fusion blocks are half as wide as the original's, and it has a quarter of the points.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from sumi_refiner import metrics, ops

NEIGHBOURS = 8
HEADS = 2


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers[:-1])


def with_global_max(features: Tensor) -> Tensor:
    return torch.cat([features, features.amax(1, keepdim=True).expand_as(features)], -1)


def small_output(network: nn.Sequential) -> nn.Sequential:
    """Start near zero, so that the first offsets are small beside the shape."""
    with torch.no_grad():
        for parameter in network[-1].parameters():
            parameter *= 0.1
    return network


class VectorAttention(nn.Module):
    """Each point weighs its neighbours channel by channel, from their features and relative positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = width // 2
        self.to_query, self.to_key_value = nn.Linear(width, inner), nn.Linear(width, 2 * inner)
        self.position = nn.Sequential(
            nn.Linear(3, inner), nn.BatchNorm1d(inner), nn.ReLU(), nn.Linear(inner, inner)
        )
        self.weigh = nn.Sequential(
            nn.Linear(inner, inner), nn.BatchNorm1d(inner), nn.ReLU(), nn.Linear(inner, inner)
        )
        self.out = nn.Linear(inner, width)

    def forward(self, features: Tensor, points: Tensor) -> Tensor:
        near = ops.knn_indices(points, points, NEIGHBOURS)
        keys, values = ops.gather_rows(self.to_key_value(features), near).chunk(2, -1)
        offsets = points[:, :, None] - ops.gather_rows(points, near)
        position = self.position(offsets.flatten(0, 2)).view(keys.shape)
        relation = self.to_query(features)[:, :, None] - keys + position
        weights = self.weigh(relation.flatten(0, 2)).view(keys.shape).softmax(2)
        return features + self.out((weights * (values + position)).sum(2))


class PointEncoder(nn.Module):
    """(B, 3, N) -> (B, width, N)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lift, self.mix = mlp(3, width // 2, width), mlp(2 * width, 2 * width, width)
        self.attention = VectorAttention(width)

    def forward(self, points: Tensor) -> Tensor:
        return self.attention(self.mix(with_global_max(self.lift(points.mT))), points.mT).mT


class SetAbstraction(nn.Module):
    """(B, N, 3) -> `npoint` keypoints and the pooled features of their neighbourhoods."""

    def __init__(self, npoint: int, width: int) -> None:
        super().__init__()
        self.npoint = npoint
        self.encode = mlp(6, width // 2, width)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        keypoints = ops.gather_rows(points, ops.farthest_points(points, self.npoint))
        groups = ops.gather_rows(points, ops.knn_indices(keypoints, points, 2 * NEIGHBOURS))
        return keypoints, self.encode(torch.cat([groups - keypoints[:, :, None], groups], -1)).amax(2)


class LSTNet(nn.Module):
    """Maps keypoints into the missing part. (B, 3, N) -> coarse, mapped points and F_k, channels-first."""

    def __init__(self, keypoints: int, width: int) -> None:
        super().__init__()
        self.sa_module_1 = SetAbstraction(keypoints, width)
        self.attention = VectorAttention(width)
        self.expand = mlp(width, 2 * width, 4 * width)
        self.to_affine = mlp(8 * width, 4 * width, 2 * width, width, 12)

    def forward(self, partial: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        keypoints, features = self.sa_module_1(partial.mT)
        features = self.attention(features, keypoints)
        affine = self.to_affine(with_global_max(self.expand(features))).unflatten(-1, (4, 3))
        mapped = (keypoints[..., None] * affine[:, :, :3]).sum(2) + affine[:, :, 3]
        return torch.cat([mapped, keypoints], 1).mT, mapped.mT, features.mT


class AttentionLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query_norm, self.context_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, HEADS, batch_first=True)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), mlp(width, width, width))

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        context = self.context_norm(context)
        # Asking for the weights picks plain products, whose bf16 backward pass is the faster on a CPU.
        attended, _ = self.attention(self.query_norm(features), context, context, need_weights=self.training)
        features = features + attended
        return features + self.feed_forward(features)


class Fusion(nn.Module):
    """Cross-attention, then self-attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cross, self.own = AttentionLayer(width), AttentionLayer(width)

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        features = self.cross(features, context)
        return self.own(features, features)


class SGFormer(nn.Module):
    """(B, 3, N), F_s and F_k -> (B, N * up_factor, 3), a parent's children in adjacent rows."""

    def __init__(self, width: int, up_factor: int) -> None:
        super().__init__()
        self.encoder = PointEncoder(width)
        self.expand_dim_1, self.expand_dim_2, self.expand_dim_3 = (mlp(width, width, width) for _ in range(3))
        self.with_keypoints, self.with_symmetry, self.with_itself = (Fusion(width) for _ in range(3))
        self.merge = mlp(2 * width, 2 * width, width)
        self.to_offsets = small_output(mlp(width, 2 * width, width, 3 * up_factor))

    def forward(self, points: Tensor, symmetry_features: Tensor, keypoint_features: Tensor) -> Tensor:
        features = self.expand_dim_1(self.encoder(points).mT)
        observed = self.with_keypoints(features, self.expand_dim_2(keypoint_features.mT))
        mirrored = self.with_symmetry(features, self.expand_dim_3(symmetry_features.mT))
        features = self.merge(torch.cat([observed, mirrored], -1))
        features = self.with_itself(features, features)
        return (points.mT[:, :, None] + self.to_offsets(features).unflatten(-1, (-1, 3))).flatten(1, 2)


class ChamferL1(nn.Module):
    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return metrics.chamfer_l1(prediction, target).mean()


class NarrowSymmCompletion(nn.Module):
    """(B, N, 3) -> [coarse (B, 2 * keypoints, 3), fine, dense], by default 256, 512 and 4,096 points."""

    def __init__(
        self,
        width: int = 128,
        keypoints: int = 128,
        up_factors: Sequence[int] = (2, 8),
        include_input: bool = False,
    ) -> None:
        super().__init__()
        self.up_factors = list(up_factors)
        self.include_input = include_input
        self.lstnet = LSTNet(keypoints, width)
        self.local_encoder = PointEncoder(width)
        self.sgformer_1, self.sgformer_2 = (SGFormer(width, factor) for factor in up_factors)
        self.loss_func: nn.Module = ChamferL1()

    def forward(self, point_cloud: Tensor) -> list[Tensor]:
        coarse, mapped, keypoint_features = self.lstnet(point_cloud.mT)
        symmetry_features = self.local_encoder(mapped)
        fine = self.sgformer_1(coarse, symmetry_features, keypoint_features)
        dense = self.sgformer_2(fine.mT, symmetry_features, keypoint_features)
        return [coarse.mT, fine, torch.cat([dense, point_cloud], 1) if self.include_input else dense]

    def get_loss(self, rets: Sequence[Tensor], gt: Tensor) -> tuple[Tensor, ...]:
        """Eq. 6 first, then the four values that SymmCompletion's runner only logs."""
        losses = [self.loss_func(cloud, gt) for cloud in rets]
        return torch.stack(losses).sum(), losses[0], losses[-1], losses[0], losses[-1]
