"""The six PointNet++ operators. Features are channels-first and indices int32, as in the originals."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner.ops.clouds import gather_columns

# `pointnet2_ops` takes a point with this squared norm or less for zero padding.
_PADDING_SQUARED_NORM = 1e-3


def furthest_point_sample(xyz: Tensor, npoint: int | Tensor) -> Tensor:
    """Pick (B, npoint) indices of (B, N, 3), starting at 0 and repeating it once the points run out."""
    return ops.farthest_points(xyz, int(npoint)).int()


def furthest_point_sample_off_origin(xyz: Tensor, npoint: int | Tensor) -> Tensor:
    """The rule of `pointnet2_ops`: after index 0, never pick a point at or near the origin."""
    eligible = xyz.detach().square().sum(-1) > _PADDING_SQUARED_NORM
    # A copy of the first pick is at distance 0, so it can only come up once the eligible points have run out.
    picks = furthest_point_sample(torch.where(eligible[..., None], xyz, xyz[:, :1]), npoint)
    first_eligible = eligible.int().argmax(1, keepdim=True).int()
    picks[:, 1:] = torch.where(eligible.gather(1, picks.long()), picks, first_eligible)[:, 1:]
    return picks


def gather_operation(features: Tensor, idx: Tensor) -> Tensor:
    """Map (B, C, N) and indices (B, m) to (B, C, m)."""
    return gather_columns(features.mT, idx.long())


def grouping_operation(features: Tensor, idx: Tensor) -> Tensor:
    """Map (B, C, N) and indices (B, m, k) to (B, C, m, k)."""
    return gather_operation(features, idx)


@torch.no_grad()
def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Euclidean distances and indices, both (B, n, 3), of the three `known` points nearest each `unknown`."""
    distances, indices = ops.knn(unknown, known, 3)
    return distances, indices.int()


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """Blend (B, C, m) by indices and weights (B, n, 3) into (B, C, n). The weights get no gradient."""
    return (grouping_operation(features, idx) * weight.detach()[:, None]).sum(-1)


@torch.no_grad()
def ball_query(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    """The first (B, m, nsample) points within `radius` of each centre, padded with the first or 0."""
    inside = torch.cdist(new_xyz, xyz, compute_mode="donot_use_mm_for_euclid_dist") < radius
    hits_so_far = inside.cumsum(-1, dtype=torch.int32)
    wanted = torch.arange(1, nsample + 1, dtype=torch.int32, device=xyz.device).repeat(*new_xyz.shape[:2], 1)
    indices = torch.searchsorted(hits_so_far, wanted, out_int32=True)
    past_the_end = xyz.shape[1]
    return torch.where(indices < past_the_end, indices, indices[..., :1] % past_the_end)


def _add_gradient(grad_out: Tensor, idx: Tensor, grad_features: Tensor) -> None:
    columns = idx.long().flatten(1)[:, None].expand(-1, grad_out.shape[1], -1)
    grad_features.scatter_add_(2, columns, grad_out.flatten(2))


def _three_nn_into(
    b: int, n: int, m: int, unknown: Tensor, known: Tensor, squared: Tensor, idx: Tensor
) -> None:
    distances, indices = three_nn(unknown, known)
    squared.copy_(distances.square())
    idx.copy_(indices)


OPERATORS: dict[str, Callable[..., Any]] = {
    operator.__name__: operator
    for operator in (
        furthest_point_sample,
        gather_operation,
        grouping_operation,
        three_nn,
        three_interpolate,
        ball_query,
    )
}

# `mm3d_pn2` has the same operators, but its `ball_query` takes other arguments.
MM3D_OPERATORS = {name: operator for name, operator in OPERATORS.items() if name != "ball_query"} | {
    "gather_points": gather_operation
}

# `pointnet2_cuda` itself takes the sizes first and fills the caller's tensors.
BUFFER_OPERATORS: dict[str, Callable[..., Any]] = {
    "furthest_point_sampling_wrapper": lambda b, n, m, xyz, _, out: out.copy_(furthest_point_sample(xyz, m)),
    "gather_points_wrapper": lambda b, c, n, m, features, idx, out: out.copy_(
        gather_operation(features, idx)
    ),
    "gather_points_grad_wrapper": lambda b, c, n, m, grad, idx, out: _add_gradient(grad, idx, out),
    "group_points_wrapper": lambda b, c, n, m, k, features, idx, out: out.copy_(
        grouping_operation(features, idx)
    ),
    "group_points_grad_wrapper": lambda b, c, n, m, k, grad, idx, out: _add_gradient(grad, idx, out),
    "ball_query_wrapper": lambda b, n, m, radius, k, centres, xyz, out: out.copy_(
        ball_query(radius, k, xyz, centres)
    ),
    "three_nn_wrapper": _three_nn_into,
    "three_interpolate_wrapper": lambda b, c, m, n, features, idx, weight, out: out.copy_(
        three_interpolate(features, idx, weight)
    ),
    "three_interpolate_grad_wrapper": lambda b, c, n, m, grad, idx, weight, out: _add_gradient(
        grad[..., None] * weight[:, None], idx, out
    ),
}
