"""The pytorch3d back end, for CUDA without Triton. It waits for the device, and orders ties its own way."""

import torch
from pytorch3d.ops import knn_points, sample_farthest_points
from torch import Tensor

from sumi_refiner.ops import torch_backend
from sumi_refiner.ops.clouds import Batch, gather_rows
from sumi_refiner.ops.torch_backend import fill_missing, usable_rows


def knn(queries: Batch, points: Batch, k: int) -> Tensor:
    if points.points.dtype == torch.float64:  # pytorch3d's kernels are for float32.
        return torch_backend.knn(queries, points, k)
    usable = usable_rows(points)
    available, usable_first = usable.sum(1), usable.byte().argsort(dim=1, descending=True, stable=True)
    found = knn_points(queries.points, gather_rows(points.points, usable_first), lengths2=available, K=k).idx
    rows = usable_first.take_along_dim(found.flatten(1), dim=1).view_as(found)
    return fill_missing(rows, usable_rows(queries) & (available > 0)[:, None], available, k)


def farthest_points(cloud: Batch, count: int) -> Tensor:
    if cloud.points.dtype == torch.float64:
        return torch_backend.farthest_points(cloud, count)
    # A copy of the first pick is never picked again.
    points = cloud.points.where(usable_rows(cloud)[:, :, None], cloud.points[:, :1].nan_to_num(0, 0, 0))
    return sample_farthest_points(points, K=count)[1].clamp(min=0)  # It pads with -1.
