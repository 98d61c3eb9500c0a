"""The `chamfer` and `chamfer_3D` extensions: squared distances and int32 indices, in both directions."""

from typing import Any

import torch
from torch import Tensor, nn

from sumi_refiner import ops


class ChamferDistance(nn.Module):
    """The usual wrapper of `chamfer_3D`: the results of `forward`, with gradients."""

    def forward(self, input1: Tensor, input2: Tensor) -> tuple[Tensor, ...]:
        return _Differentiable.apply(input1, input2)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        results = forward(a, b)
        ctx.save_for_backward(a, b, *results[2:])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(backward(*ctx.saved_tensors, *gradients[:2]))


WRAPPER = {"chamfer_3DDist": ChamferDistance, "chamfer_3DFunction": _Differentiable}


@torch.no_grad()
def forward(a: Tensor, b: Tensor) -> list[Tensor]:
    """Map (B, n, 3) and (B, m, 3) to squared distances (B, n), (B, m) and indices (B, n), (B, m)."""
    a_to_b, nearest_in_b = ops.nearest(a, b)
    b_to_a, nearest_in_a = ops.nearest(b, a)
    return [a_to_b.square(), b_to_a.square(), nearest_in_b.int(), nearest_in_a.int()]


@torch.no_grad()
def backward(
    a: Tensor, b: Tensor, nearest_in_b: Tensor, nearest_in_a: Tensor, grad_a_to_b: Tensor, grad_b_to_a: Tensor
) -> list[Tensor]:
    """Turn the gradients of `forward`'s two distances into those of `a` and `b`."""
    in_b = nearest_in_b.long()[..., None].expand_as(a)
    in_a = nearest_in_a.long()[..., None].expand_as(b)
    pull_on_a = 2 * grad_a_to_b[..., None] * (a - b.gather(1, in_b))
    pull_on_b = 2 * grad_b_to_a[..., None] * (b - a.gather(1, in_a))
    return [pull_on_a.scatter_add(1, in_a, -pull_on_b), pull_on_b.scatter_add(1, in_b, -pull_on_a)]


def forward_into(a: Tensor, b: Tensor, *buffers: Tensor) -> None:
    """`forward`, writing its four results into the caller's tensors."""
    for buffer, result in zip(buffers, forward(a, b), strict=True):
        buffer.copy_(result)


def backward_into(
    a: Tensor,
    b: Tensor,
    grad_a: Tensor,
    grad_b: Tensor,
    grad_a_to_b: Tensor,
    grad_b_to_a: Tensor,
    nearest_in_b: Tensor,
    nearest_in_a: Tensor,
) -> None:
    """`backward`, adding its results to the caller's `grad_a` and `grad_b`."""
    of_a, of_b = backward(a, b, nearest_in_b, nearest_in_a, grad_a_to_b, grad_b_to_a)
    grad_a += of_a
    grad_b += of_b
