"""The PCN benchmark: SPLIT/complete/SYNSET/ID.pcd and SPLIT/partial/SYNSET/ID/VIEW.pcd."""

import copy
import json
from pathlib import Path

import numpy as np

from sumi_refiner.data.files import paired_files
from sumi_refiner.data.frames import check_nearby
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
from sumi_refiner.data.synsets import CATEGORIES
from sumi_refiner.io import read_points
from sumi_refiner.io.folders import is_hidden, some, without_suffix

PCN = Protocol("PCN", "pcn", "as stored", by_category=True, test_samples=1200)
SYNSETS = ("02691156", "02933112", "02958343", "03001627", "03636649", "04256520", "04379243", "04530566")


def is_pcn_split(folder: Path) -> bool:
    """Say whether `folder` has scans, and complete shapes filed under PCN's synsets and nothing else."""
    if not ((folder / "complete").is_dir() and (folder / "partial").is_dir()):
        return False
    names = {entry.name for entry in (folder / "complete").iterdir() if not is_hidden(entry.name)}
    return bool(names) and names <= set(SYNSETS)


class PCNSplit(Split):
    """One sample per shape: a random view, mirrored at random, in training, and view 00 otherwise."""

    def __init__(
        self, name: str, folder: Path, held_out: HeldOut | None, scan_points: int, augment: bool
    ) -> None:
        scans = paired_files(folder)
        every = _indexed(folder, list(scans))
        self._complete = [every[row] for row in rows_of(name, every, held_out)]
        self._scans = [scans[file] for file in self._complete]
        labels = [_label(file, views[0]) for file, views in zip(self._complete, self._scans, strict=True)]
        super().__init__(PCN, name, labels)
        for label in labels:
            if name != "train" and label.name != f"{label.shape}/00":
                raise ValueError(
                    f"{folder / 'partial' / label.shape / '00.pcd'}, the view that is scored, is missing"
                )
        self._folder, self._mirrored = folder, augment and name == "train"
        self._scan_points: int | None = scan_points
        self._target_points = len(read_points(folder / "complete" / self._complete[0]))

    def _load(self, index: int, rng: np.random.Generator) -> Pair:
        training = self.name == "train"
        views = self._scans[index]
        scan = read_points(self._folder / "partial" / views[rng.integers(len(views)) if training else 0])
        target = read_points(self._folder / "complete" / self._complete[index]).astype(np.float32)
        if len(target) != self._target_points:
            raise ValueError(
                f"{self._complete[index]} has {len(target):,} points, "
                f"but {self._complete[0]} has {self._target_points:,}"
            )
        if not training:
            check_nearby("scan", scan[scan.any(axis=1)], target)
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
        return {label.name: label.shape for label in self.labels if label.name == f"{label.shape}/00"}

    def stored_scans(self) -> Split:
        stored = copy.copy(self)
        stored._mirrored, stored._scan_points = False, None
        if self.name == "train":
            pairs = [
                (file, view)
                for file, views in zip(self._complete, self._scans, strict=True)
                for view in views
            ]
            stored._complete, stored._scans = [file for file, _ in pairs], [[view] for _, view in pairs]
            stored.labels = [_label(file, view) for file, view in pairs]
        return stored


def _label(file: str, view: str) -> Label:
    return Label(without_suffix(view), CATEGORIES[file.partition("/")[0]], without_suffix(file))


def _indexed(folder: Path, files: list[str]) -> list[str]:
    """Return the files that PCN.json lists for this split, or all of them if there is no PCN.json."""
    index = folder.parent / "PCN.json"
    if not index.is_file():
        return files
    with naming(index):
        try:
            listed = [
                f"{category['taxonomy_id']}/{shape}.pcd"
                for category in json.loads(index.read_bytes())
                for shape in category[folder.name]
            ]
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"expected a list of categories, each with taxonomy_id and {folder.name}"
            ) from error
    missing = set(listed) - set(files)
    if missing:
        raise ValueError(f"{index} lists shapes that {folder / 'complete'} lacks: {some(missing)}")
    return sorted(listed)


def open_pcn(path: Path, sources: dict[str, Path], scan_points: int, augment: bool) -> Data:
    def build(name: str, source: Path, held_out: HeldOut | None) -> Split:
        return PCNSplit(name, source, held_out, scan_points, augment)

    return divide(path, PCN, sources, build, share=0.05)
