"""A user's own data: complete shapes that are scanned on the fly, or partial and complete pairs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from sumi_refiner.data.files import paired_files
from sumi_refiner.data.simulate import simulate_pair
from sumi_refiner.data.splits import (
    Data,
    HeldOut,
    Label,
    Pair,
    Protocol,
    Split,
    divide,
    naming,
    pad_scan,
    rows_of,
)
from sumi_refiner.data.store import PackedMeshes, ShapeStore
from sumi_refiner.geometry.axes import upright
from sumi_refiner.geometry.box import Box
from sumi_refiner.geometry.shape import Shape, surface_points, unit_shape
from sumi_refiner.io import read_mesh, read_points
from sumi_refiner.io.folders import point_files, without_suffix

_FRAME = "each complete shape scaled to a longest side of 1"
SHAPES = Protocol("Simulated scans of own shapes", "finetune", _FRAME)
PAIRS = Protocol("Own pairs", "finetune", _FRAME)
HELD_OUT_SHARE = 0.1

Mesh = tuple[np.ndarray, np.ndarray | None]


@dataclass(frozen=True)
class Scanning:
    """How samples are made of own data; `open_data` describes the fields."""

    scan_points: int
    target_points: int
    up: str
    augment: bool
    turn: bool
    views: int

    def __post_init__(self) -> None:
        upright(self.up)  # It refuses a name that is no axis.
        for name in ("scan_points", "target_points", "views"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")


class _UnitShapes:
    """Complete shapes with y up and a longest side of 1, and the way there from each one's file."""

    def __init__(self, names: Sequence[str], meshes: Iterable[Mesh], up: str) -> None:
        self._axes = upright(up)
        self._boxes: list[Box] = []
        self.shapes = ShapeStore(self._normalised(names, meshes))

    def _normalised(self, names: Sequence[str], meshes: Iterable[Mesh]) -> Iterator[Shape]:
        for name, (vertices, triangles) in zip(names, meshes, strict=True):
            with naming(f"shape {name}"):
                if triangles is not None:  # A vertex that no face uses must not widen the box.
                    used, rows = np.unique(triangles, return_inverse=True)
                    vertices, triangles = vertices[used], rows.reshape(-1, 3)
                vertices = vertices @ self._axes
                shape = unit_shape(vertices, triangles)
            self._boxes.append(Box.around(vertices))
            yield shape

    def move(self, row: int, points: np.ndarray) -> np.ndarray:
        return self._boxes[row].enter(points @ self._axes)


class SimulatedScans(Split):
    """Complete shapes: a fresh scan of each in training, and `views` fixed clean scans of each otherwise."""

    def __init__(
        self, name: str, shapes: Sequence[Label], meshes: Iterable[Mesh], scanning: Scanning
    ) -> None:
        self._scanning = scanning
        self._views = 1 if name == "train" else scanning.views
        labels = [
            shape._replace(name=f"{shape.name}/{view}") if self._views > 1 else shape
            for shape in shapes
            for view in range(self._views)
        ]
        super().__init__(SHAPES, name, labels)
        self._units = _UnitShapes([shape.name for shape in shapes], meshes, scanning.up)
        self.shapes = self._units.shapes

    def _load(self, index: int, rng: np.random.Generator) -> Pair:
        return simulate_pair(
            self.shapes,
            index // self._views,
            rng,
            scan_points=self._scanning.scan_points,
            target_points=self._scanning.target_points,
            augment=self._scanning.augment and self.name == "train",
            turn=self._scanning.turn,
        )

    def to_sample_frame(self, index: int, points: np.ndarray) -> np.ndarray:
        if self._scanning.turn:
            raise ValueError("saved predictions need shapes in their own heading: open them with turn=False")
        return self._units.move(index // self._views, points)


class ScanPairs(Split):
    """Measured scans and their complete shapes, a sample a scan. Scans are read as they are needed."""

    def __init__(self, name: str, folder: Path, held_out: HeldOut | None, scanning: Scanning) -> None:
        scans = paired_files(folder)
        every = list(scans)
        complete = [every[row] for row in rows_of(name, [without_suffix(file) for file in every], held_out)]
        self._scans = [(row, scan) for row, file in enumerate(complete) for scan in scans[file]]
        labels = [_label(complete[row])._replace(name=without_suffix(scan)) for row, scan in self._scans]
        super().__init__(PAIRS, name, labels)
        self._folder, self._scanning = folder, scanning
        self._units = _UnitShapes(complete, _read_meshes(folder / "complete", complete), scanning.up)

    def _load(self, index: int, rng: np.random.Generator) -> Pair:
        row, file = self._scans[index]
        scan = read_points(self._folder / "partial" / file)
        scan = self._units.move(row, scan[scan.any(axis=1)])  # Padding stays padding only if it is not moved.
        if len(scan) and np.abs(np.median(scan, axis=0)).max() > 1:
            raise ValueError("the scan lies outside its complete shape; a pair must share one frame and unit")
        target = surface_points(self._units.shapes[row], self._scanning.target_points, rng)
        return pad_scan(scan, self._scanning.scan_points, rng), target

    def to_sample_frame(self, index: int, points: np.ndarray) -> np.ndarray:
        return self._units.move(self._scans[index][0], points)


def open_shapes(path: Path, sources: dict[str, Path], scanning: Scanning) -> Data:
    """Open complete shapes; a source is a folder of files or one file of packed meshes."""

    def build(name: str, source: Path, held_out: HeldOut | None) -> Split:
        if source.is_file():
            packed = PackedMeshes(source)
            rows = rows_of(name, packed.families, held_out)
            labels = [Label(packed.names[row], packed.categories[row], packed.names[row]) for row in rows]
            return SimulatedScans(name, labels, packed.meshes(rows), scanning)
        every = point_files(source)
        if not every:
            raise ValueError(f"{source} holds no meshes or point clouds")
        files = [every[row] for row in rows_of(name, [without_suffix(file) for file in every], held_out)]
        return SimulatedScans(name, [_label(file) for file in files], _read_meshes(source, files), scanning)

    return divide(path, SHAPES, sources, build, HELD_OUT_SHARE)


def open_pairs(path: Path, sources: dict[str, Path], scanning: Scanning) -> Data:
    """Open pairs; a source is a folder that holds partial/ and complete/."""

    def build(name: str, source: Path, held_out: HeldOut | None) -> Split:
        return ScanPairs(name, source, held_out, scanning)

    return divide(path, PAIRS, sources, build, HELD_OUT_SHARE)


def _label(file: str) -> Label:
    """A shape's category is the first folder of its path."""
    name = without_suffix(file)
    return Label(name, name.partition("/")[0] if "/" in name else "shapes", name)


def _read_meshes(folder: Path, files: Iterable[str]) -> Iterator[Mesh]:
    waiting = tqdm(files, "reading shapes", leave=False, unit="file", delay=3, disable=None)
    return (read_mesh(folder / file) for file in waiting)
