"""Farthest point sampling: one program per cloud runs the whole loop."""

import triton
import triton.language as tl

from sumi_refiner.ops.triton_backend.common import INFINITY, cloud_length, load_points, squared_norm


@triton.jit(do_not_specialize=["size", "count"])
def sample(
    points: tl.tensor,
    lengths: tl.tensor,
    spilled_gaps: tl.tensor,
    picks: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Fill (B, count) `picks`. A gap is a point's squared distance to the nearest pick.

    The first BLOCK points and their gaps stay in registers. Any others are read again for each pick, with
    their gaps in (B, size) `spilled_gaps`, which starts as infinity.
    """
    cloud = tl.program_id(0).to(tl.int64)
    length = cloud_length(lengths, cloud, size)
    x, y, z, usable = load_points(points, cloud, size, length, tl.arange(0, BLOCK))
    gaps = tl.where(usable, INFINITY, tl.zeros_like(x))
    pick = tl.full((), 0, tl.int32)
    tl.store(picks + cloud * count, pick)
    for step in range(1, count):
        pick_x, pick_y, pick_z, _ = load_points(points, cloud, size, length, pick)
        gaps = _narrowed(gaps, x - pick_x, y - pick_y, z - pick_z)
        widest, pick = tl.max(gaps, 0, return_indices=True)
        if spilled_gaps is not None:
            for first in range(BLOCK, length, BLOCK // 2):
                rows = first + tl.arange(0, BLOCK // 2)
                more_x, more_y, more_z, more_usable = load_points(points, cloud, size, length, rows)
                more_gaps = tl.load(spilled_gaps + cloud * size + rows, mask=more_usable, other=0)
                more_gaps = _narrowed(more_gaps, more_x - pick_x, more_y - pick_y, more_z - pick_z)
                tl.store(spilled_gaps + cloud * size + rows, more_gaps, mask=more_usable)
                gap, place = tl.max(more_gaps, 0, return_indices=True)
                pick, widest = tl.where(gap > widest, first + place, pick), tl.maximum(gap, widest)
            tl.debug_barrier()  # The next pick may read a gap in another thread than wrote it.
        tl.store(picks + cloud * count + step, pick)


@triton.jit
def _narrowed(gaps: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    distances = squared_norm(x, y, z)
    return tl.where(distances < gaps, distances, gaps)
