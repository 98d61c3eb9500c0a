"""Small sums on (..., 3, N) vectors. The points come last, because a CPU vectorises along that axis."""

import math

import torch
from torch import Tensor

_SHORT = 1e-4  # Of a squared length. Below it, a vector's length and direction are no longer told apart.


def squared(vectors: Tensor) -> Tensor:
    """(..., 1, N) squared lengths."""
    return vectors.square().sum(dim=-2, keepdim=True)


def log_length(vectors: Tensor) -> Tensor:
    """(..., N) logarithms of the lengths, scaled to about unit size."""
    return (vectors.square().sum(dim=-2) + _SHORT).log() / 4 + 0.5


def cosines(first: Tensor, second: Tensor) -> Tensor:
    """(..., N) cosines between vectors, which fade to 0 with their lengths."""
    sizes = (first.square().sum(dim=-2) + _SHORT) * (second.square().sum(dim=-2) + _SHORT)
    return (first * second).sum(dim=-2) * torch.rsqrt(sizes)


def along(normals: Tensor, vectors: Tensor) -> Tensor:
    """The parts of `vectors` along `normals`, less of them where a normal is shorter than 1."""
    return normals * (normals * vectors).sum(dim=-2, keepdim=True)


def hemisphere(count: int, like: Tensor) -> Tensor:
    """(count, 3) directions on a Fibonacci spiral."""
    index = torch.arange(count, dtype=like.dtype, device=like.device)
    height, angle = (index + 0.5) / count, index * math.pi * (3 - 5**0.5)
    ring = (1 - height.square()).sqrt()
    return torch.stack([ring * angle.cos(), ring * angle.sin(), height], dim=1)
