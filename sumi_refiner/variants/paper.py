"""The method as published: x_t enters first, by global attention.

With E a Transformer encoder, C cross-attention, S self-attention and P_c the coarse points:

    F   = S(C(E(P_c), E(x_t, t)))                           Eq. 3 and 4
    F'  = [S(C(F, F_k)), S(C(F, F_s))]                      Eq. 5
    x0  = P_c + head(S(C(F', F')))                          `split` points of each coarse point

Training takes one step, from the ground truth noised to a random t. Sampling starts from pure noise.
With T = 0, both are the one step from pure noise.
"""

from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from sumi_refiner import ops
from sumi_refiner._checks import check_rows
from sumi_refiner.diffusion import Sampler, add_noise
from sumi_refiner.nn.attention import FusionBlock, PointEncoder, PositionEmbedding, zero_linear
from sumi_refiner.nn.fusion import GuidedFusion, Guides
from sumi_refiner.nn.upsampler import Prediction
from sumi_refiner.schedulers import Scheduler, pure_noise_scheduler
from sumi_refiner.variants.base import Inputs, Sizes
from sumi_refiner.variants.upsampling import Layout, Upsampling

HEADS = 4


class State(NamedTuple):
    """E(P_c) (B, N, width), F_k and F_s at that width, the latest prediction, and the caller's `target`."""

    layout: Layout
    coarse_features: Tensor
    guides: Guides
    prediction: Prediction
    target: Any


class Paper(Upsampling[State]):
    WIDTH = 256
    STEPS = None
    READS_COARSE_FEATURES = False
    TRAINS_ON_TARGET = True
    PUBLISHED = True
    RADIUS = 3**0.5  # Unit variance along each axis, like the noise.
    TANGENT_PLANES = 0

    def build(self, sizes: Sizes) -> None:
        width, self.as_published = sizes.width, sizes.as_published
        self.coarse_encoder = PointEncoder(3, width, HEADS)
        if sizes.noisy or self.as_published:
            self.time_embedding = PositionEmbedding(1, width)
            self.noisy_encoder = PointEncoder(3, width, HEADS)
            self.noisy_norm = nn.LayerNorm(width)
        self.noisy_fusion = FusionBlock(width, HEADS)
        self.guided_fusion = GuidedFusion(width, HEADS, sizes.keypoint_dim, sizes.symmetry_dim)
        if self.as_published:
            self.head, self.feature_width = zero_linear(2 * width, self.split * 3), 2 * width + 3
        else:
            self.expand = nn.Sequential(nn.Linear(2 * width, self.split * width), nn.GELU())
            self.head = zero_linear(width, 3)

    @staticmethod
    def default_scheduler(timesteps: int) -> Scheduler:
        return pure_noise_scheduler(timesteps)

    def prepare(self, inputs: Inputs, steps: int) -> State:
        layout = self.lay_out(inputs)
        features = self.coarse_encoder(layout.frame.enter(inputs.coarse) / (2 * self.RADIUS))
        guides = self.guided_fusion.project(inputs.keypoint_features, inputs.symmetry_features)
        return State(layout, features, guides, Prediction(layout.start, features), inputs.target)

    def step(self, state: State, x_t: Tensor | None, time: Tensor | None) -> tuple[Tensor, State]:
        noisy_features = None
        if x_t is not None and time is not None:
            embedded_time = self.time_embedding(time[:, None, None])
            encoded = self.noisy_encoder(x_t.detach() / (2 * self.RADIUS), embedded_time)
            noisy_features = self.noisy_norm(encoded)
        fused = self.guided_fusion(self.noisy_fusion(state.coarse_features, noisy_features), state.guides)
        if self.as_published:
            moves = self.head(fused).reshape_as(state.layout.start)
            # Its own move is all that tells a fine point from the others of its parent.
            features = torch.cat([fused.repeat_interleave(self.split, dim=1), moves.to(fused.dtype)], dim=2)
        else:
            features = rearrange(self.expand(fused), "b n (split c) -> b (n split) c", split=self.split)
            moves = self.head(features)
        x_0 = state.layout.start + moves * (self.RADIUS / 8)
        return x_0, state._replace(prediction=Prediction(x_0, features))

    def sample(self, state: State, sampler: Sampler) -> State:
        start, scheduler = state.layout.start, sampler.scheduler
        if scheduler is None and self.as_published:
            return sampler.reported(
                self.step(state, sampler.noise(1, start)[0], start.new_ones(len(start)))[1]
            )
        if scheduler is None or not self.training:
            return sampler.reverse(self.step, state, start, from_pure_noise=True)

        guess_noise, time_noise, noise = sampler.noise(3, start)
        total = scheduler.config["num_train_timesteps"]
        if state.target is None:  # Its own guess from pure noise stands in.
            clean = self.step(state, guess_noise, start.new_full((len(start),), (total - 1) / total))[0]
        else:
            clean = state.layout.frame.enter(_resampled(state.target, start))
        # A Gaussian's quantile is uniform. Drawn so, a cloud's timestep follows that cloud's own generator.
        uniform = torch.special.ndtr(time_noise[:, 0, 0])
        t = (uniform * total).long().clamp(max=total - 1)
        return sampler.reported(self.step(state, add_noise(scheduler, clean, noise, t), t / total)[1])

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if f"{prefix}head.weight" in state_dict and self.as_published == (
            f"{prefix}expand.0.weight" in state_dict
        ):
            raise RuntimeError(
                f"These weights have the other head: pass as_published={not self.as_published}."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _resampled(target: Any, like: Tensor) -> Tensor:
    """An evenly spread subset of `target` with the shape of `like`, which repeats points if it must."""
    points, lengths = ops.as_padded(target)
    check_rows("target", points, len(like), "M", 3)
    order = ops.farthest_points(points, like.shape[1], lengths=lengths)
    distinct = 1 + (order > 0).sum(dim=1, keepdim=True)
    rows = order.gather(1, torch.arange(like.shape[1], device=like.device) % distinct)
    return ops.gather_rows(points.detach(), rows).to(like.dtype)
