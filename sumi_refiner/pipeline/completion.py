"""Completing scans from Python."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from sumi_refiner.geometry.axes import Up, Vector
from sumi_refiner.io import Cloud
from sumi_refiner.io.cloud import CONFIDENCE, NORMALS
from sumi_refiner.io.objects import points_and_triangles
from sumi_refiner.model import SUMICompletion
from sumi_refiner.pipeline.attributes import completed_cloud, confidence_field
from sumi_refiner.pipeline.devices import to_device
from sumi_refiner.pipeline.generation import Generated, check_options, doubts, generate
from sumi_refiner.pipeline.scan import Scan, prepare
from sumi_refiner.weights import BUNDLED

Model = SUMICompletion | str | os.PathLike[str] | None
Key = TypeVar("Key")

_GPU_BATCH = 32
# More are no faster there, and a lone scan's result is the same to the last bit in any company.
_CPU_BATCH = 1
_BATCH_POINTS = 2_000_000  # a batch's measured points wait in memory until it is written


@dataclass(frozen=True)
class CompletedScan:
    """The measured points, exact and in their order, then the generated ones, surest first."""

    points: np.ndarray
    """(N, 3) float64."""
    generated: np.ndarray
    """(N,) bool."""
    confidence: np.ndarray | None
    """(N,): the chance that a point is within 2% of the object's size of its surface; 1 if it was measured.

    Like `normals`, it is None from a model with no surface head.
    """
    normals: np.ndarray | None
    """(N, 3) of unit length, facing outwards. Measured points that came with normals keep them."""
    up: np.ndarray
    """(3,): the direction that was given or found."""
    notes: tuple[str, ...]
    """Reasons to doubt the result."""
    cloud: Cloud
    """All of this, with the scan's colours and other fields, for `io.write_cloud`."""


def complete(
    points: Any,
    *,
    model: Model = None,
    up: Up | None = None,
    sensor: Vector | None = None,
    count: int | None = None,
    steps: int | None = None,
    sample: bool = False,
    seed: int = 0,
) -> np.ndarray:
    """Complete the scan of one object, in whatever units, position and pose it has.

    Args:
        points: (N, 3), or whatever else `io.as_points` takes. Non-finite rows and zero padding are left
            out of the result.
        model: a model or the folder of one; the bundled model by default.
        up: what points up in the scan: "x", "y" or "z", with a minus sign if need be, or a vector. By default
            it is found, or for a model that cannot find it is y.
        sensor: where the scanner stood. Nothing is generated between there and the scan.
        count: how many points to generate; by default as many as cover what is missing.
        steps: reverse diffusion steps; by default the model's own number.
        sample: draw, by `seed`, one whole shape of those that the scan allows.

    Returns:
        (N + count, 3) float64: the measured points, exact and in their order, then the generated ones.
    """
    scan = _prepared(points, "the scan", up, sensor, seed)
    network = _network(model, None)
    check_options(network, count, sample, sensor is not None)
    (generated,) = generate([scan], network, count=count, steps=steps, sample=sample)
    return np.concatenate([scan.measured.points, scan.restore(generated.points)])


def complete_scans(
    scans: Iterable[Any],
    *,
    model: Model = None,
    up: Up | None = None,
    sensor: Vector | Sequence[Vector | None] | None = None,
    count: int | None = None,
    steps: int | None = None,
    sample: bool = False,
    seed: int = 0,
    device: str | None = None,
) -> list[CompletedScan]:
    """Complete several scans, each of one object, and return all that is known of each result.

    The arguments are those of `complete`. `sensor` is one position for all scans, or one for each. `device`
    is by default the GPU if there is one, or for a loaded model the one that it is on.
    """
    if isinstance(scans, Cloud | str) or not isinstance(scans, Iterable) or getattr(scans, "ndim", 3) == 2:
        raise ValueError("scans must be a list of scans; pass [scan] for a single one")
    clouds = list(scans)
    shared = (
        sensor is None
        or isinstance(sensor, str)
        or all(isinstance(x, float | int) or getattr(x, "ndim", 1) == 0 for x in sensor)
    )
    sensors: list[Any] = [sensor] * len(clouds) if shared or sensor is None else list(sensor)
    if len(sensors) != len(clouds):
        raise ValueError(
            f"sensor must be one position, or one for each of {len(clouds)} scans, got {len(sensors)}"
        )
    prepared = [(n, _prepared(clouds[n], f"scan {n}", up, sensors[n], seed)) for n in range(len(clouds))]
    network = _network(model, device)
    check_options(network, count, sample, sensor is not None)
    return [
        _result(scan, generated)
        for _, scan, generated in in_batches(prepared, network, count=count, steps=steps, sample=sample)
    ]


def load_model(folder: str | os.PathLike[str] | None = None, device: str | None = None) -> SUMICompletion:
    """The model in `folder`, or the bundled one, on `device`: by default the GPU if there is one."""
    return to_device(SUMICompletion.from_pretrained(BUNDLED if folder is None else folder), device)


def in_batches(
    scans: Iterable[tuple[Key, Scan]], model: SUMICompletion, **options: Any
) -> Iterator[tuple[Key, Scan, Generated]]:
    """`generate` with `options`, for as many scans at a time as suit the model's device."""
    size = _CPU_BATCH if next(model.parameters()).is_cpu else _GPU_BATCH
    batch: list[tuple[Key, Scan]] = []

    def finished() -> Iterator[tuple[Key, Scan, Generated]]:
        results = generate([scan for _, scan in batch], model, **options) if batch else []
        return ((key, scan, result) for (key, scan), result in zip(batch, results, strict=True))

    for item in scans:
        batch.append(item)
        if len(batch) == size or sum(len(scan.measured.points) for _, scan in batch) > _BATCH_POINTS:
            yield from finished()
            batch = []
    yield from finished()


_bundled_model = functools.cache(load_model)


def _network(model: Model, device: str | None) -> SUMICompletion:
    if isinstance(model, SUMICompletion):
        return model if device is None else to_device(model, device)
    return _bundled_model(None, device) if model is None else load_model(model, device)


def _prepared(held: Any, name: str, up: Up | None, sensor: Vector | None, seed: int) -> Scan:
    array, triangles = points_and_triangles(held, "points" if name == "the scan" else name)
    cloud = held if isinstance(held, Cloud) else Cloud(array, triangles=triangles)
    try:
        return prepare(
            replace(cloud, points=array.astype(np.float64, copy=False)), up=up, sensor=sensor, seed=seed
        )
    except ValueError as error:
        raise ValueError(f"cannot complete {name}: {error}") from error


def _result(scan: Scan, generated: Generated) -> CompletedScan:
    cloud = completed_cloud(scan, generated, adding=("normals", CONFIDENCE))
    assert cloud.generated is not None
    confidence = normals = None
    if generated.confidence is not None:
        confidence = cloud.fields[confidence_field(scan.measured)]
        normals = np.stack([cloud.fields[name] for name in NORMALS], axis=1)
    up = scan.turn_back(generated.up[None])[0]
    return CompletedScan(
        cloud.points, cloud.generated, confidence, normals, up, doubts(scan, generated), cloud
    )
