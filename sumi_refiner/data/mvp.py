"""The MVP benchmark, in its original layout of four densities and in the challenge's, read row by row."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from sumi_refiner.data.files import contents
from sumi_refiner.data.splits import Data, HeldOut, Label, Pair, Protocol, Split, divide, naming, rows_of

VIEWS = 26
CATEGORIES = (
    *("airplane", "cabinet", "car", "chair", "lamp", "sofa", "table", "watercraft"),
    *("bed", "bench", "bookshelf", "bus", "guitar", "motorbike", "pistol", "skateboard"),
)
_ORIGINAL = {"train": "mvp_train_input.h5", "test": "mvp_test_input.h5"}
_CHALLENGE = {"train": "MVP_Train_CP.h5", "test": "MVP_Test_CP.h5"}
_CHALLENGE_POINTS = 2048


class _Rows:
    """The arrays `keys` of an HDF5 file, end to end. Each process opens the file for itself."""

    def __init__(self, path: Path, keys: list[str]) -> None:
        self._path, self._keys = path, keys
        self._opened: tuple[int, list[Any]] | None = None
        self.sizes = [len(array) for array in self._arrays()]

    def _arrays(self) -> list[Any]:
        if self._opened is None or self._opened[0] != os.getpid():
            import h5py

            with naming(self._path):
                file = h5py.File(self._path, "r")
                if not all(key in file for key in self._keys):
                    raise ValueError(f"found the arrays {', '.join(file)}; expected {', '.join(self._keys)}")
            self._opened = os.getpid(), [file[key] for key in self._keys]
        return self._opened[1]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None}

    def __getitem__(self, row: int) -> np.ndarray:
        for array, size in zip(self._arrays(), self.sizes, strict=True):
            if row < size:
                return array[row].astype(np.float32, copy=False)
            row -= size
        raise IndexError(row)

    def whole(self) -> np.ndarray:
        return np.concatenate([array[()] for array in self._arrays()])


class MVPSplit(Split):
    """One sample per scan, as stored. Scan i shows shape i // 26, and is named by its number."""

    def __init__(
        self, protocol: Protocol, name: str, scans: Path, targets: Path, held_out: HeldOut | None
    ) -> None:
        # The original layout keeps eight of the sixteen categories in arrays of their own.
        prefixes = [""] if scans == targets else ["", "novel_"]
        self._scans = _Rows(scans, [f"{prefix}incomplete_pcds" for prefix in prefixes])
        self._targets = _Rows(targets, [f"{prefix}complete_pcds" for prefix in prefixes])
        classes = _Rows(scans, [f"{prefix}labels" for prefix in prefixes])
        if not self._scans.sizes == classes.sizes == [VIEWS * size for size in self._targets.sizes]:
            raise ValueError(
                f"{scans} has {sum(self._scans.sizes):,} scans and {sum(classes.sizes):,} labels for "
                f"{sum(self._targets.sizes):,} complete shapes; expected {VIEWS} of each per shape"
            )
        numbers = classes.whole().ravel()
        if not np.isin(numbers, range(len(CATEGORIES))).all():
            raise ValueError(f"{scans} has labels outside 0 to {len(CATEGORIES) - 1}")
        shapes = [f"shape {row // VIEWS}" for row in range(len(numbers))]
        self._rows = rows_of(name, shapes, held_out)
        labels = [Label(str(row), CATEGORIES[int(numbers[row])], shapes[row]) for row in self._rows]
        super().__init__(protocol, name, labels)

    def _load(self, index: int, rng: np.random.Generator) -> Pair:
        row = self._rows[index]
        return self._scans[row], self._targets[row // VIEWS]


def is_mvp(path: Path) -> bool:
    return bool(_present(path, _ORIGINAL) or _present(path, _CHALLENGE))


def mvp_densities(path: Path) -> dict[int, dict[str, Path]]:
    """Return the scan file of each split, for each number of target points that the folder has."""
    original, challenge = _present(path, _ORIGINAL), _present(path, _CHALLENGE)
    densities = {_CHALLENGE_POINTS: challenge} if challenge else {}
    for points in (2048, 4096, 8192, 16384):
        if original and any(path.glob(f"mvp_*_gt_{points}pts.h5")):
            densities[points] = original
    return densities


def open_mvp(path: Path, target_points: int | None) -> Data:
    """Open the density `target_points`, by default the lowest that the folder has."""
    densities = mvp_densities(path)
    if not densities:
        raise ValueError(f"{path} has MVP's scans but no mvp_SPLIT_gt_Npts.h5. Found: {contents(path)}")
    points = min(densities) if target_points is None else target_points
    if points not in densities:
        raise ValueError(
            f"{path} has MVP at {', '.join(map(str, sorted(densities)))} points, not at {points}"
        )
    protocol = Protocol(f"MVP at {points:,} points", "mvp", "as stored", "cd_l2", 10_000, test_samples=41_600)

    def build(name: str, scans: Path, held_out: HeldOut | None) -> Split:
        targets = scans.with_name(scans.name.replace("_input", f"_gt_{points}pts"))
        return MVPSplit(protocol, name, scans, targets, held_out)

    data = divide(path, protocol, densities[points], build, share=0.05)
    data.options["target_points"] = points
    return data


def _present(folder: Path, names: dict[str, str]) -> dict[str, Path]:
    return {split: folder / name for split, name in names.items() if (folder / name).is_file()}
