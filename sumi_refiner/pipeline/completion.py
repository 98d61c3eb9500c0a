"""Running the network on prepared scans."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner._modes import eval_mode
from sumi_refiner.geometry.axes import Up
from sumi_refiner.io import Cloud
from sumi_refiner.io.objects import points_and_triangles
from sumi_refiner.model import SUMICompletion
from sumi_refiner.pipeline.devices import to_device
from sumi_refiner.pipeline.scan import NETWORK_POINTS, Scan, prepare
from sumi_refiner.weights import BUNDLED

MOST_GENERATED = 1_000_000

_COVERED = 0.015  # of the scan's longest side: a generated point this near the scan adds little to it


def complete(
    points: Any,
    *,
    model: SUMICompletion | str | os.PathLike[str] | None = None,
    up: Up = "y",
    count: int | None = None,
    steps: int | None = None,
    seed: int = 0,
) -> np.ndarray:
    """Complete the scan of one object, in whatever units and position it has.

    Args:
        points: (N, 3), or whatever else `io.as_points` takes. Non-finite rows and zero padding are left
            out of the result.
        model: a model or the folder of one; the bundled model by default.
        up: what points up in the scan: "x", "y" or "z", with a minus sign if need be, or a vector.
        count: how many points to generate; by default as many as the model makes in one pass.
        steps: reverse diffusion steps; by default the model's own number.

    Returns:
        (N + count, 3) float64: the measured points, exact and in their order, then the generated ones.
    """
    array, triangles = points_and_triangles(points)
    try:
        scan = prepare(Cloud(array.astype(np.float64, copy=False), triangles=triangles), up=up, seed=seed)
    except ValueError as error:
        raise ValueError(f"cannot complete the scan: {error}") from error
    if not isinstance(model, SUMICompletion):
        model = _bundled_model() if model is None else load_model(model)
    return np.concatenate([scan.measured.points, *generate([scan], model, count=count, steps=steps)])


def load_model(folder: str | os.PathLike[str] | None = None, device: str | None = None) -> SUMICompletion:
    """The model in `folder`, or the bundled one, on `device`: by default the GPU if there is one."""
    return to_device(SUMICompletion.from_pretrained(BUNDLED if folder is None else folder), device)


_bundled_model = functools.cache(load_model)


def generate(
    scans: Sequence[Scan], model: SUMICompletion, *, count: int | None = None, steps: int | None = None
) -> list[np.ndarray]:
    """The (count, 3) float64 generated points of each scan, in its own frame. The scans are one batch."""
    dense_points = model.config["dense_points"]
    count = dense_points if count is None else count
    if not 1 <= count <= MOST_GENERATED:
        raise ValueError(f"count must be from 1 to {MOST_GENERATED:,}, got {count}")
    with eval_mode(model):
        passes = [_run_pass(scans, model, number, steps) for number in range(-(-count // dense_points))]
    return [
        scan.restore(choose_generated(candidates, torch.from_numpy(scan.sample), count).numpy())
        for scan, candidates in zip(scans, torch.cat(passes, dim=1), strict=True)
    ]


def choose_generated(candidates: Tensor, scan: Tensor, count: int) -> Tensor:
    """Pick (count, 3) of the model's (M, 3) points: evenly, and first where the (n, 3) `scan` has none."""
    if count == len(candidates):
        return candidates
    gaps = ops.nearest(candidates[None], scan[None])[0][0]
    farthest_first = gaps.argsort(descending=True, stable=True)
    eligible = candidates[farthest_first[: max(count, int((gaps > _COVERED).sum()))]]
    return eligible if len(eligible) == count else eligible[ops.farthest_points(eligible[None], count)[0]]


def _run_pass(scans: Sequence[Scan], model: SUMICompletion, number: int, steps: int | None) -> Tensor:
    """The (B, dense_points, 3) clouds on the CPU. Each pass sees other points and draws other noise."""
    # Always the same length and a generator of its own: a scan's batch must not change its result.
    batch = np.zeros((len(scans), NETWORK_POINTS, 3), np.float32)
    generators = []
    for rows, scan in zip(batch, scans, strict=True):
        rng = np.random.default_rng([scan.seed, number])
        chosen = rng.permutation(len(scan.sample))[:NETWORK_POINTS]
        rows[: len(chosen)] = scan.sample[chosen]
        generators.append(torch.Generator().manual_seed(int(rng.integers(2**63))))
    partial = torch.from_numpy(batch).to(next(model.parameters()).device)
    dense = model(partial, num_inference_steps=steps, generator=generators).dense.float().cpu()
    if not dense.isfinite().all():
        raise ValueError("the model gave points that are not finite; its weights are damaged or diverged")
    return dense
