"""Attention layers, the paper's fusion block, and the Transformer encoder of points."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner._precision import is_autocasting
from sumi_refiner.ops.fusion import fused

OCTAVES = 5


class Scope(NamedTuple):
    """The `anchors` (B, A), the only rows that self-attention sees, and a `bias` (B, heads, N, A)."""

    anchors: Tensor | None = None
    bias: Tensor | None = None


EVERYTHING = Scope()


class Linear(nn.Linear):
    """A linear layer that takes any floating type: coordinates stay wide when the weights are not."""

    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias)


class TimedLinear(nn.Module):
    """A linear `layer` whose weights slide with the diffusion's time, so that steps can do different jobs."""

    def __init__(self, layer: nn.Linear, timed: bool) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.noisy = copy.deepcopy(layer) if timed else None

    def forward(self, input: Tensor, time: Tensor | None) -> Tensor:
        """`time` (B,) is t / T, the same for every cloud."""
        if time is None or self.noisy is None:
            return _linear(input, self.weight, self.bias)
        share = time[0].to(self.weight.dtype)
        return _linear(
            input, self.weight.lerp(self.noisy.weight, share), self.bias.lerp(self.noisy.bias, share)
        )


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """Two linear layers around a GELU."""
    return nn.Sequential(Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


def zero_linear(inputs: int, outputs: int) -> Linear:
    """A layer that outputs zero until it is trained, so that a new refiner changes nothing."""
    layer = Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class FeedForward(nn.Module):
    """A pre-norm residual MLP on (..., width) features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = mlp(width, 2 * width, width)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.mlp(self.norm(features))


class GatedFeedForward(nn.Module):
    """`FeedForward` with a SwiGLU, whose products suit geometry: a normal times a distance, for one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate, self.value = nn.Linear(width, 3 * width // 2), nn.Linear(width, 3 * width // 2)
        self.output = nn.Linear(3 * width // 2, width)

    def forward(self, features: Tensor) -> Tensor:
        normalised = self.norm(features)
        return features + self.output(functional.silu(self.gate(normalised)) * self.value(normalised))


class AttentionLayer(nn.Module):
    """A pre-norm Transformer layer. Queries come from `features`; keys and values from `context`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width)
        self.feed_forward = FeedForward(width)

    def forward(self, features: Tensor, context: Tensor | None = None, scope: Scope = EVERYTHING) -> Tensor:
        """Update (B, N, width) from a normalised (B, M, width) `context` or, without one, from itself."""
        normalised, bias = self.norm(features), None
        if context is None:
            context = normalised if scope.anchors is None else ops.gather_rows(normalised, scope.anchors)
            bias = scope.bias
        query, key, value = (
            rows.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for rows in (self.query(normalised), self.key(context), self.value(context))
        )
        attended = _attend(query, key, value, bias).transpose(1, 2).flatten(2)
        return self.feed_forward(features + self.output(attended))


class FusionBlock(nn.Module):
    """S(C(features, context)) of Eq. 3 and 4: cross-attention, then self-attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.cross_attention = AttentionLayer(width, heads)
        self.self_attention = AttentionLayer(width, heads)

    def forward(self, features: Tensor, context: Tensor | None = None, scope: Scope = EVERYTHING) -> Tensor:
        return self.self_attention(self.cross_attention(features, context, scope), scope=scope)


class PositionEmbedding(nn.Module):
    """Features (B, N, width) of (B, N, channels) coordinates that lie within about 1 of the origin."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.mlp = mlp(channels * (1 + 2 * OCTAVES), width, width)

    def forward(self, coordinates: Tensor) -> Tensor:
        return self.mlp(_with_waves(coordinates))


@fused("bn. -> bn.")
def _with_waves(coordinates: Tensor) -> Tensor:
    frequencies = math.pi / 2 * 2 ** torch.arange(OCTAVES, device=coordinates.device)
    # The fast waves' gradients would be large and erratic, and drown the loss's own pull on a point.
    phases = (coordinates.detach()[..., None] * frequencies).flatten(2)
    return torch.cat([coordinates, phases.sin(), phases.cos()], dim=2)


class PointEncoder(nn.Module):
    """A Transformer encoder from (B, N, channels) coordinates to (B, N, width) features."""

    def __init__(self, channels: int, width: int, heads: int) -> None:
        super().__init__()
        self.embedding = PositionEmbedding(channels, width)
        self.attention = AttentionLayer(width, heads)

    def forward(self, coordinates: Tensor, extra: Tensor | None = None, scope: Scope = EVERYTHING) -> Tensor:
        """`extra` (B, N or 1, width) is added to the embedded coordinates."""
        features = self.embedding(coordinates)
        return self.attention(features if extra is None else features + extra, scope=scope)


def _linear(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if not is_autocasting(input) or input.dtype == torch.float64:
        input = input.to(weight.dtype)
    return functional.linear(input, weight, bias)


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.to(query.dtype)
    # On the CPU the fused kernel's bf16 backward pass is several times slower than plain products.
    if query.is_cpu and query.dtype == torch.bfloat16 and key.shape[2] <= 1024:
        scores = query @ (key * key.shape[-1] ** -0.5).mT
        return (scores if bias is None else scores + bias).softmax(dim=-1) @ value
    return functional.scaled_dot_product_attention(query, key, value, attn_mask=bias)
