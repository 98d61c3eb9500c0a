"""The denoiser as the paper draws it: x_t enters first, by global attention."""

from __future__ import annotations  # torch 2.4 cannot compile an inner function's `A | None`.

from collections.abc import Callable

from einops import rearrange
from torch import Tensor, nn

from sumi_refiner.nn.attention import FusionBlock, PointEncoder, PositionEmbedding, zero_linear
from sumi_refiner.nn.denoiser import Conditions, Prediction
from sumi_refiner.nn.fusion import GuidedFusion

HEADS = 4


class PaperDenoiser(nn.Module):
    """Eq. 3 to 5, then a fully connected head that makes `split` points of each coarse point."""

    RADIUS = 3**0.5  # Unit variance along each axis, like the noise.
    PLANES = 0

    def __init__(
        self, width: int, split: int, keypoint_dim: int | None, symmetry_dim: int | None, noisy: bool
    ) -> None:
        super().__init__()
        self.split = split
        self.coarse_encoder = PointEncoder(3, width, HEADS)
        if noisy:
            self.time_embedding = PositionEmbedding(1, width)
            self.noisy_encoder = PointEncoder(3, width, HEADS)
            self.noisy_norm = nn.LayerNorm(width)
        self.noisy_fusion = FusionBlock(width, HEADS)
        self.guided_fusion = GuidedFusion(width, HEADS, keypoint_dim, symmetry_dim)
        self.expand = nn.Sequential(nn.Linear(2 * width, split * width), nn.GELU())
        self.head = zero_linear(width, 3)

    def forward(self, conditions: Conditions) -> Callable[[Tensor | None, Tensor | None], Prediction]:
        """Do the work that no step repeats, and return the step: (x_t, t / T) -> prediction.

        x_t is (B, any, 3) and t / T is (B,). Both are None when T is 0.
        """
        coarse_features = self.coarse_encoder(conditions.coarse / (2 * self.RADIUS))
        guides = self.guided_fusion.project(conditions.keypoint_features, conditions.symmetry_features)

        def predict(x_t: Tensor | None, time: Tensor | None) -> Prediction:
            noisy_features = None
            if x_t is not None and time is not None:
                embedded_time = self.time_embedding(time[:, None, None])
                noisy_features = self.noisy_norm(self.noisy_encoder(x_t / (2 * self.RADIUS), embedded_time))
            fused = self.guided_fusion(self.noisy_fusion(coarse_features, noisy_features), guides)
            features = rearrange(self.expand(fused), "b n (split c) -> b (n split) c", split=self.split)
            return Prediction(conditions.start + self.head(features) * (self.RADIUS / 8), features)

        return predict
