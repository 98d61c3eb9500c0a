"""Refining the prediction of any network, as arrays or tensors, with no training."""

import functools
import os
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sumi_refiner._modes import eval_mode
from sumi_refiner.geometry.agreement import Sized, frame_fault
from sumi_refiner.geometry.surface import as_coordinates, measured_rows
from sumi_refiner.io import as_points
from sumi_refiner.refiner import SUMIRefiner

FEWEST_PREDICTED, FEWEST_MEASURED, MOST_POINTS = 64, 16, 1_000_000
# In radii of the prediction.
_FARTHEST_SCAN = 0.5
_SMALLEST_SCAN = 0.02
_POINTS_AT_ONCE = 2**19  # On an accelerator. A CPU is quickest with one cloud, which fits its cache.


def refine(
    prediction: Any,
    partial: Any,
    *,
    model: SUMIRefiner | str | os.PathLike[str] | None = None,
    steps: int | None = None,
) -> Any:
    """Make a network's prediction more accurate. Pose, units, offset and row order do not matter.

    Args:
        prediction: an array or tensor, (N, 3) or (B, N, 3), or a list of clouds.
        partial: the scan that it was made from, in the same frame: (P, 3), or for a batch (B, P, 3), a list
            or `Pointclouds`. In both, (0, 0, 0) rows and rows that are not finite are padding.
        model: a universal refiner, or the folder of one; the bundled one by default.
        steps: reverse diffusion steps; by default the refiner's own number.

    Returns:
        The same kind, shape and type as `prediction`, with no gradient. Padding and measured points stay
        exactly as they are. In a batch, a pair that cannot be refined comes back unchanged, with a warning.
    """
    batched = _is_batch(prediction)
    predictions, scans = _clouds(prediction, "prediction", batched), _clouds(partial, "partial", batched)
    if len(predictions) != len(scans):
        raise ValueError(f"there are {len(predictions)} predictions, but {len(scans)} scans")
    refiner = _refiner(model, predictions[0].device)
    device = next(refiner.parameters()).device

    pairs = [
        (as_coordinates(cloud).to(device), scan.to(device))
        for cloud, scan in zip(predictions, scans, strict=True)
    ]
    faults = {index: fault for index, pair in enumerate(pairs) if (fault := _fault(*pair))}
    if len(faults) == len(pairs):
        raise ValueError(f"cannot refine {'any cloud of the batch' if batched else 'the cloud'}: {faults[0]}")
    for index, fault in faults.items():
        warnings.warn(f"cloud {index} of the batch is returned unchanged: {fault}", stacklevel=2)

    results = list(predictions)
    with eval_mode(refiner):
        for group in _groups(
            [index for index in range(len(pairs)) if index not in faults], predictions, device
        ):
            clouds = torch.stack([pairs[index][0] for index in group])
            measured = torch.nn.utils.rnn.pad_sequence([pairs[index][1] for index in group], batch_first=True)
            for index, cloud in zip(
                group, refiner(clouds, partial=measured, num_inference_steps=steps), strict=True
            ):
                results[index] = cloud.to(predictions[index])
    return _like(prediction, results) if batched else _like_one(prediction, results[0])


def _is_batch(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and np.ndim(value[0]) != 1
    return hasattr(value, "points_list") or getattr(value, "ndim", 2) == 3


def _clouds(value: Any, name: str, batched: bool) -> list[Tensor]:
    """Each cloud of `value` as an (N, 3) floating tensor."""
    if batched and not _is_batch(value):
        raise ValueError(f"the prediction is a batch, so {name} must be one too: (B, P, 3) or a list")
    if batched and not len(value):
        raise ValueError(f"{name} is a batch of no clouds")
    clouds = []
    for cloud in (value.points_list() if hasattr(value, "points_list") else value) if batched else [value]:
        if not (isinstance(cloud, Tensor) and cloud.is_floating_point() and cloud.shape[1:] == (3,)):
            points = as_points(cloud, name)
            cloud = torch.from_numpy(np.array(points, points.dtype.newbyteorder("="), order="C"))
        if len(cloud) > MOST_POINTS:
            raise ValueError(
                f"{name} has {len(cloud):,} points, and the limit is {MOST_POINTS:,}: thin it first"
            )
        clouds.append(cloud.detach())
    return clouds


def _refiner(model: SUMIRefiner | str | os.PathLike[str] | None, device: torch.device) -> SUMIRefiner:
    if model is None:
        return _bundled(device)
    refiner = model if isinstance(model, SUMIRefiner) else SUMIRefiner.from_pretrained(model).to(device)
    if refiner.denoiser.UPSAMPLES:
        raise ValueError(
            f"refine needs a universal refiner, but this one is {refiner.variant!r}: it runs in its host"
        )
    return refiner


@functools.cache
def _bundled(device: torch.device) -> SUMIRefiner:
    with torch.inference_mode(False):
        return SUMIRefiner.from_pretrained().to(device)


def _fault(prediction: Tensor, scan: Tensor) -> str | None:
    """Why an (N, 3) prediction and its (P, 3) scan cannot be refined, if they cannot."""
    samples = {}
    for name, cloud, fewest in (
        ("prediction", prediction, FEWEST_PREDICTED),
        ("scan", scan, FEWEST_MEASURED),
    ):
        cloud = as_coordinates(cloud.cpu())
        real = np.flatnonzero(measured_rows(cloud[None]).numpy())
        if len(real) < fewest:
            return f"the {name} has {len(real)} finite points that are not (0, 0, 0), and {fewest} are needed"
        sample = cloud.numpy().take(real[:: len(real) // 2048 + 1], axis=0).astype(np.float64)
        by_axis = np.ascontiguousarray(sample.T)
        centred = by_axis - np.sort(by_axis)[:, (len(sample) - 1) // 2, None]
        distances = np.sqrt(np.square(centred).sum(axis=0))
        # Nearly the farthest point: a weak network may pile most of its points on one spot.
        radius = float(np.interp(0.99 * (len(sample) - 1), np.arange(len(sample)), np.sort(distances)))
        _, breadth, length = np.linalg.eigvalsh(np.cov(centred.compress(distances <= 4 * radius, axis=1)))
        if not breadth > 1e-10 * length:
            return f"the {name} is degenerate: its points {'lie on one line' if radius > 0 else 'coincide'}"
        samples[name] = Sized(name, sample, radius)
    return frame_fault(samples["scan"], samples["prediction"], "radius", _FARTHEST_SCAN, _SMALLEST_SCAN)


def _groups(indices: list[int], predictions: list[Tensor], device: torch.device) -> list[list[int]]:
    """Runs of `indices` whose predictions can share a call."""
    groups: list[list[int]] = []
    for index in indices:
        cloud, last = predictions[index], predictions[groups[-1][0]] if groups else None
        alike = last is not None and (last.shape, last.dtype) == (cloud.shape, cloud.dtype)
        if alike and device.type != "cpu" and len(groups[-1]) * len(cloud) < _POINTS_AT_ONCE:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def _like(batch: Any, results: list[Tensor]) -> Any:
    if hasattr(batch, "points_list"):
        return batch.update_padded(torch.nn.utils.rnn.pad_sequence(results, batch_first=True))
    clouds = [_like_one(cloud, result) for cloud, result in zip(batch, results, strict=True)]
    if isinstance(batch, list | tuple):
        return type(batch)(clouds)
    return torch.stack(clouds) if isinstance(batch, Tensor) else np.stack(clouds)


def _like_one(cloud: Any, result: Tensor) -> Any:
    """`result` as a tensor or an array, with any further columns that `cloud` has."""
    if isinstance(cloud, Tensor):
        return torch.cat([result.to(cloud.device), cloud.detach()[:, 3:]], dim=1)
    if isinstance(cloud, np.ndarray) and cloud.ndim == 2:
        return np.concatenate([result.numpy(), cloud[:, 3:]], axis=1)
    return result.numpy()
