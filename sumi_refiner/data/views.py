"""Benchmarks that store a few scans of each complete cloud: PCN and Projected-ShapeNet."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sumi_refiner.data.frames import check_nearby
from sumi_refiner.data.splits import Identity, Label, Pair, Protocol, Split, pad_scan
from sumi_refiner.data.synsets import CATEGORIES
from sumi_refiner.io import read_points
from sumi_refiner.io.folders import without_suffix


class Viewed(NamedTuple):
    """A shape's name as SYNSET/ID, its complete cloud, and its scans. The first of them is scored."""

    shape: str
    complete: Path
    scans: Sequence[str]

    def label(self) -> Label:
        synset = self.shape.partition("/")[0]
        return Label(without_suffix(self.scans[0]), CATEGORIES.get(synset, synset), self.shape)


class StoredViews(Split):
    """One sample per shape: a random view, mirrored at random, in training, and the first view otherwise."""

    def __init__(
        self,
        protocol: Protocol,
        name: str,
        folder: Path,
        shapes: list[Viewed],
        scan_points: int,
        augment: bool,
    ) -> None:
        super().__init__(protocol, name, [shape.label() for shape in shapes])
        self._folder, self._shapes, self._mirrored = folder, shapes, augment and name == "train"
        self._scan_points: int | None = scan_points
        self._first_views = {label.name: label.shape for label in self.labels}
        self._target_points = len(read_points(shapes[0].complete))

    def _load(self, index: int, rng: np.random.Generator) -> Pair:
        training = self.name == "train"
        _, complete, views = self._shapes[index]
        scan = read_points(self._folder / views[int(rng.integers(len(views))) if training else 0])
        target = read_points(complete).astype(np.float32)
        if len(target) != self._target_points:
            raise ValueError(
                f"{complete} has {len(target):,} points, "
                f"but {self._shapes[0].complete} has {self._target_points:,}"
            )
        if not training:
            check_nearby("scan", scan if scan.all() else scan[scan.any(axis=1)], target)
        partial = pad_scan(scan, self._scan_points, rng)
        for axis in (0, 2):
            if self._mirrored and rng.random() < 0.5:
                partial[:, axis] *= -1
                target[:, axis] *= -1
        return partial, target

    def identities(self) -> dict[str, Identity]:
        # As ShapeNet-55 names them, which has many of the same shapes.
        return {label.shape: label.shape.replace("/", "-") for label in self.labels}

    def named_by_shape(self) -> dict[str, str]:
        return {name: shape for name, shape in self._first_views.items() if name.endswith(("/00", "/0"))}

    def stored_scans(self) -> Split:
        stored = copy.copy(self)
        stored._mirrored, stored._scan_points = False, None
        if self.name == "train":
            stored._shapes = [shape._replace(scans=[view]) for shape in self._shapes for view in shape.scans]
            stored.labels = [shape.label() for shape in stored._shapes]
        return stored
