"""The CUDA back end. Every choice here follows from shapes alone, so the host never waits for the device."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from sumi_refiner.ops import torch_backend
from sumi_refiner.ops.clouds import Batch
from sumi_refiner.ops.triton_backend.sampling import sample
from sumi_refiner.ops.triton_backend.search import QUERIES, STEP, search
from sumi_refiner.ops.triton_backend.tiles import morton_keys, tile_boxes

PAIRS_WORTH_SORTING = 1 << 28  # Below this, comparing every pair should cost less than the extra launches.
MOST_TILES = 256
MOST_NEIGHBOURS = 64  # Sixteen fit a thread's registers, and these spill a few hundred bytes.
RESIDENT_BYTES = 1 << 15  # Of one coordinate of the points that sampling keeps in registers.
KEYS_A_PROGRAM = 1024
BOXED_AT_ONCE = 512


class Tiled(NamedTuple):
    """Clouds with their (B, N) order on a curve and the (B, tiles, 3, 2) boxes of its runs, or neither."""

    points: Tensor
    lengths: Tensor | None
    order: Tensor | None = None
    boxes: Tensor | None = None
    tile_size: int = 0


def knn(queries: Batch, points: Batch, k: int) -> Tensor:
    if k > MOST_NEIGHBOURS:
        return torch_backend.knn(queries, points, k)
    return _search(*_tiled_if_large(queries, points, k), k)


def nearest_both_ways(first: Batch, second: Batch) -> tuple[Tensor, Tensor]:
    one, other = _tiled_if_large(first, second, 1)
    return _search(one, other, 1), _search(other, one, 1)


def farthest_points(cloud: Batch, count: int) -> Tensor:
    points = cloud.points
    batch, size, _ = points.shape
    block = min(triton.next_power_of_2(size), RESIDENT_BYTES // points.element_size())
    spilled_gaps = points.new_full((batch, size), torch.inf) if size > block else None
    picks = points.new_empty((batch, count), dtype=torch.int64)
    warps = min(16, triton.cdiv(block, 256))
    _launch(sample, batch, *cloud, spilled_gaps, picks, size, count, BLOCK=block, num_warps=warps)
    return picks


def _tiled_if_large(first: Batch, second: Batch, k: int) -> tuple[Tiled, Tiled]:
    pairs = first.points.shape[0] * first.points.shape[1] * second.points.shape[1]
    if pairs * k < PAIRS_WORTH_SORTING:
        return Tiled(*first), Tiled(*second)
    return _tiled(first), _tiled(second)


def _tiled(cloud: Batch) -> Tiled:
    batch, size, _ = cloud.points.shape
    keys = cloud.points.new_empty((batch, size), dtype=torch.int32)
    _launch(morton_keys, batch * triton.cdiv(size, KEYS_A_PROGRAM), *cloud, keys, size, BLOCK=KEYS_A_PROGRAM)
    order = keys.argsort(dim=1)
    tile_size = max(STEP.value, triton.next_power_of_2(triton.cdiv(size, MOST_TILES)))
    tiles = triton.cdiv(size, tile_size)
    boxes = cloud.points.new_empty((batch, tiles, 3, 2))
    _launch(tile_boxes, batch * tiles, *cloud, order, boxes, size, tile_size, BLOCK=BOXED_AT_ONCE)
    return Tiled(*cloud, order, boxes, tile_size)


def _search(queries: Tiled, cloud: Tiled, k: int) -> Tensor:
    batch, query_size, _ = queries.points.shape
    indices = queries.points.new_empty((batch, query_size, k), dtype=torch.int64)
    _launch(
        search,
        batch * triton.cdiv(query_size, QUERIES.value),
        queries.points,
        queries.lengths,
        queries.order,
        cloud.points,
        cloud.lengths,
        cloud.order,
        cloud.boxes,
        indices,
        query_size,
        cloud.points.shape[1],
        k,
        cloud.tile_size,
        SLOTS=triton.next_power_of_2(k),
        TILES=MOST_TILES,
        num_warps=1,
    )
    return indices


def _launch(kernel: Any, programs: int, points: Tensor, *arguments: Any, **options: int) -> None:
    # Fusing a multiply and an add in one place and not another could round a box's bound above a distance.
    with torch.cuda.device_of(points):
        kernel[(programs,)](points, *arguments, enable_fp_fusion=False, **options)
