"""Batches of clouds as padded tensors: their checks, their masks and their rows."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sumi_refiner.ops.fusion.tracing import Symbols


class Pointclouds(Protocol):
    """The part of `pytorch3d.structures.Pointclouds` that is read here."""

    def points_padded(self) -> Tensor: ...

    def num_points_per_cloud(self) -> Tensor: ...


AnyClouds = Tensor | Pointclouds


class Batch(NamedTuple):
    """Checked clouds: (B, N, 3) float32 or float64 points, and (B,) int64 lengths unless every row counts."""

    points: Tensor
    lengths: Tensor | None


def as_padded(cloud: AnyClouds) -> tuple[Tensor, Tensor | None]:
    """Return the (B, N, 3) points and (B,) lengths of a pytorch3d `Pointclouds`, or a tensor and None."""
    if isinstance(cloud, Tensor):
        return cloud, None
    if not hasattr(cloud, "points_padded"):
        raise TypeError(f"expected a torch.Tensor or a pytorch3d Pointclouds, got {type(cloud).__name__}")
    return cloud.points_padded(), cloud.num_points_per_cloud()


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Pick rows of (B, N, C) `values` by (B, ...) `indices`, into (B, ..., C), differentiably.

    An index outside [0, N) is an error.
    """
    if values.ndim != 3 or indices.shape[:1] != values.shape[:1]:
        raise ValueError(
            "expected values of shape (B, N, C) and indices of shape (B, ...), "
            f"got {tuple(values.shape)} and {tuple(indices.shape)}"
        )
    batch, rows, channels = values.shape
    if isinstance(values, Symbols):  # A kernel has one cloud at a time.
        return values.gather(1, indices.reshape(batch, -1, 1).expand(-1, -1, channels)).view(
            *indices.shape, channels
        )
    if batch > 1:
        first_rows = torch.arange(0, batch * rows, rows, device=indices.device)
        flat = indices + first_rows.view(batch, *[1] * (indices.ndim - 1))
        # -1 makes `index_select` object, where the sum would have read from another cloud.
        indices = flat.where(indices.clamp(0, rows - 1) == indices, -1)
    return values.flatten(0, 1).index_select(0, indices.flatten()).view(*indices.shape, channels)


def gather_columns(values: Tensor, indices: Tensor) -> Tensor:
    """`gather_rows` with the channels first: (B, N, C) values at (B, ...) indices, as (B, C, ...)."""
    flat = indices.flatten(1).unsqueeze(1).expand(-1, values.shape[2], -1)
    return values.mT.gather(2, flat).unflatten(2, indices.shape[1:])


def real_rows(points: Tensor, lengths: Tensor) -> Tensor:
    """Return the (B, N) mask of the rows of (B, N, ...) `points` that are not padding."""
    return torch.arange(points.shape[1], device=points.device) < lengths[:, None]


def checked(name: str, cloud: AnyClouds, lengths: Tensor | None) -> Batch:
    """Check the argument called `name` without reading its values, and widen half types to float32."""
    points, own_lengths = as_padded(cloud)
    if points.ndim != 3 or points.shape[2] != 3 or points.shape[1] == 0:
        raise ValueError(f"{name} must have shape (B, N, 3) with N at least 1, got {tuple(points.shape)}")
    if not points.is_floating_point():
        raise ValueError(f"{name} must hold floating-point coordinates, got {points.dtype}")
    if own_lengths is not None:
        if lengths is not None:
            raise ValueError(f"{name} is a Pointclouds, which has its own lengths: pass no others")
        lengths = own_lengths
    if lengths is not None:
        if not isinstance(lengths, Tensor):
            raise TypeError(f"the lengths of {name} must be a torch.Tensor, got {type(lengths).__name__}")
        if lengths.shape != points.shape[:1] or lengths.is_floating_point() or lengths.dtype == torch.bool:
            raise ValueError(
                f"the lengths of {name} must be integers of shape ({len(points)},), "
                f"got {lengths.dtype} of shape {tuple(lengths.shape)}"
            )
        lengths = lengths.to(points.device, torch.int64)
    return Batch(points if points.dtype == torch.float64 else points.float(), lengths)


def checked_pair(
    names: tuple[str, str], clouds: tuple[AnyClouds, AnyClouds], lengths: tuple[Tensor | None, Tensor | None]
) -> tuple[Batch, Batch]:
    """Check two arguments against each other too, and bring them to the wider of their dtypes."""
    first, second = checked(names[0], clouds[0], lengths[0]), checked(names[1], clouds[1], lengths[1])
    if first.points.shape[0] != second.points.shape[0] or first.points.device != second.points.device:
        raise ValueError(
            f"{names[0]} and {names[1]} must have the same batch size and device, got "
            f"{len(first.points)} on {first.points.device} and {len(second.points)} on {second.points.device}"
        )
    if first.points.dtype != second.points.dtype:
        return Batch(first.points.double(), first.lengths), Batch(second.points.double(), second.lengths)
    return first, second
