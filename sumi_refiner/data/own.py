"""A user's own data: complete shapes that are scanned on the fly, or partial and complete pairs."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from sumi_refiner.data.files import check_only_shapes, paired_files
from sumi_refiner.data.frames import check_on_surface
from sumi_refiner.data.simulate import FEWEST_POINTS, simulate_pair
from sumi_refiner.data.splits import (
    Data,
    HeldOut,
    Identity,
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
_SURFACE_POINTS = 4096  # Of a complete shape, to see whether a scan lies on it.
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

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
        self.moments: list[list[float]] = []
        self.cloud_sizes: list[int | None] = []
        self.shapes = ShapeStore(self._normalised(names, meshes))

    def _normalised(self, names: Sequence[str], meshes: Iterable[Mesh]) -> Iterator[Shape]:
        for name, (vertices, triangles) in zip(names, meshes, strict=True):
            with naming(f"shape {name}"):
                if triangles is not None:  # A vertex that no face uses must not widen the box.
                    used, rows = np.unique(triangles, return_inverse=True)
                    vertices, triangles = vertices[used], rows.reshape(-1, 3)
                elif (
                    ~vertices.any(axis=1)
                ).sum() > 1:  # Zero rows, other than one at the origin, are padding.
                    vertices = vertices[vertices.any(axis=1)]
                vertices = vertices @ self._axes
                shape = unit_shape(vertices, triangles)
            self._boxes.append(Box.around(vertices))
            self.moments.append(_moments(shape))
            self.cloud_sizes.append(len(vertices) if triangles is None else None)
            yield shape

    def move(self, row: int, points: np.ndarray) -> np.ndarray:
        return self._boxes[row].enter(points @ self._axes)


def _moments(shape: Shape) -> list[float]:
    """Numbers that tell a shape of unit size from others, whatever its file's format, order and up axis."""
    corners = shape.vertices if shape.triangles is None else shape.vertices[shape.triangles.ravel()]
    by_axis = np.abs(np.ascontiguousarray(corners.T, dtype=np.float64))
    moments = np.sort([by_axis.mean(axis=1), np.square(by_axis).mean(axis=1)], axis=1)
    return [*moments.ravel().round(7).tolist(), len(corners)]


class _OwnSplit(Split):
    """`_shape_rows` has the row in `_units` of each sample's complete shape."""

    _units: _UnitShapes
    _shape_rows: list[int]
    _scanning: Scanning

    @property
    def conventions(self) -> dict[str, str]:
        return {"up axis": self._scanning.up}

    def identities(self) -> dict[str, Identity]:
        rows = zip(self.labels, self._shape_rows, strict=True)
        return {label.shape: self._units.moments[row] for label, row in rows}

    def distinct_target_rows(self, index: int) -> int | None:
        return self._units.cloud_sizes[self._shape_rows[index]]

    def to_sample_frame(self, index: int, points: np.ndarray) -> np.ndarray:
        return self._units.move(self._shape_rows[index], points)


class SimulatedScans(_OwnSplit):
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
        self._shape_rows = [index // self._views for index in range(len(labels))]
        self.shapes = self._units.shapes

    def _load(self, index: int, rng: np.random.Generator) -> Pair:
        return simulate_pair(
            self.shapes,
            self._shape_rows[index],
            rng,
            scan_points=self._scanning.scan_points,
            target_points=self._scanning.target_points,
            augment=self._scanning.augment and self.name == "train",
            turn=self._scanning.turn,
        )

    def to_sample_frame(self, index: int, points: np.ndarray) -> np.ndarray:
        if self._scanning.turn:
            raise ValueError("saved predictions need shapes in their own heading: open them with turn=False")
        return super().to_sample_frame(index, points)

    @property
    def conventions(self) -> dict[str, str]:
        heading = "a random heading" if self._scanning.turn else "its own heading"
        return super().conventions | {"scans": f"{self._views} simulated of each shape, at {heading}"}

    def stored_scans(self) -> Split:
        raise ValueError(
            "a refiner needs the scan that each prediction was made from, and this data has only complete "
            "shapes; put the scans in partial/ and the shapes in complete/"
        )


class ScanPairs(_OwnSplit):
    """Measured scans and their complete shapes, one sample per scan. Scans are read as they are needed."""

    def __init__(self, name: str, folder: Path, held_out: HeldOut | None, scanning: Scanning) -> None:
        scans = paired_files(folder)
        every = list(scans)
        complete = [every[row] for row in rows_of(name, [without_suffix(file) for file in every], held_out)]
        self._scans = [scan for file in complete for scan in scans[file]]
        self._shape_rows = [row for row, file in enumerate(complete) for _ in scans[file]]
        labels = [
            _label(file)._replace(name=without_suffix(scan)) for file in complete for scan in scans[file]
        ]
        super().__init__(PAIRS, name, labels)
        self._folder, self._scanning = folder, scanning
        self._scan_points: int | None = scanning.scan_points
        self._checked: set[int] = set()
        self._units = _UnitShapes(complete, _read_meshes(folder / "complete", complete, every), scanning.up)

    def _load(self, index: int, rng: np.random.Generator) -> Pair:
        shape = self._units.shapes[self._shape_rows[index]]
        scan = read_points(self._folder / "partial" / self._scans[index])
        scan = self.to_sample_frame(index, scan[scan.any(axis=1)])  # Moved, padding would become points.
        if index not in self._checked:
            count = min(_SURFACE_POINTS, self.distinct_target_rows(index) or _SURFACE_POINTS)
            check_on_surface(scan, surface_points(shape, count, np.random.default_rng(0)))
            self._checked.add(index)
        target = surface_points(shape, self._scanning.target_points, rng)
        return pad_scan(scan, self._scan_points, rng), target

    def stored_scans(self) -> Split:
        stored = copy.copy(self)
        stored._scan_points = None
        return stored


def open_shapes(path: Path, sources: dict[str, Path], scanning: Scanning) -> Data:
    """Open complete shapes; a source is a folder of files or one file of packed meshes."""

    def build(name: str, source: Path, held_out: HeldOut | None) -> Split:
        if source.is_file():
            packed = PackedMeshes(source)
            rows = rows_of(name, packed.families, held_out)
            labels = [Label(packed.names[row], packed.categories[row], packed.names[row]) for row in rows]
            return SimulatedScans(name, labels, packed.meshes(rows), scanning)
        check_only_shapes(source)
        every = point_files(source)
        if not every:
            raise ValueError(f"{source} holds no meshes or point clouds")
        files = [every[row] for row in rows_of(name, [without_suffix(file) for file in every], held_out)]
        return SimulatedScans(
            name, [_label(file) for file in files], _read_meshes(source, files, every), scanning
        )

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


def _read_meshes(folder: Path, files: Iterable[str], every: Sequence[str]) -> Iterator[Mesh]:
    """Read `files`, which are among `every` one of `folder`, and refuse numbers that are no shape."""
    other_formats = sum(not file.lower().endswith(_TABLE_SUFFIXES) for file in every)
    for file in tqdm(files, "reading shapes", leave=False, unit="file", delay=3, disable=None):
        vertices, triangles = read_mesh(folder / file)
        # A table with no more rows than there are shapes beside it is a list of them.
        is_list = file.lower().endswith(_TABLE_SUFFIXES) and len(vertices) <= other_formats
        if triangles is None and (is_list or len(vertices) < FEWEST_POINTS):
            raise ValueError(
                f"{folder / file} has only {len(vertices):,} rows, so it is no complete shape; "
                "move it out of the folder"
            )
        yield vertices, triangles
