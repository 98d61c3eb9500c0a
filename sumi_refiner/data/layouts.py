"""Recognising a benchmark or a user's own data from its folder."""

import os
from pathlib import Path

from sumi_refiner.data.files import contents, split_folders
from sumi_refiner.data.mvp import is_mvp, open_mvp
from sumi_refiner.data.own import Scanning, open_pairs, open_shapes
from sumi_refiner.data.pcn import is_pcn_split, open_pcn
from sumi_refiner.data.shapenet import is_shapenet, open_shapenet
from sumi_refiner.data.splits import Data
from sumi_refiner.io import READ_SUFFIXES
from sumi_refiner.io.folders import is_hidden, point_files, some

SCAN_POINTS = 2048
TARGET_POINTS = 16384
# Only partial/ is read, but none of these must pass for a category of complete shapes.
_SCAN_FOLDERS = {"partial", "partials", "incomplete", "input"}
_EXPECTED = (
    "PCN (train/, val/ and test/, each with partial/ and complete/), ShapeNet-55/34 (shapenet_pc/ and its "
    "lists), MVP (mvp_test_input.h5 or MVP_Test_CP.h5), partial/ and complete/ folders of pairs, "
    f"packed meshes (train.npz), or meshes and complete clouds ({', '.join(sorted(READ_SUFFIXES))})"
)


def open_data(
    path: str | os.PathLike[str],
    *,
    scan_points: int = SCAN_POINTS,
    target_points: int | None = None,
    up: str = "y",
    augment: bool = True,
    turn: bool = True,
    views: int = 4,
) -> Data:
    """Recognise the data at `path`; its `.train`, `.val` and `.test` are datasets.

    Args:
        scan_points: rows of a partial cloud of own data or PCN.
        target_points: points of a target of own data, 16,384 by default; on MVP, the density.
        up: the axis that points up in own data.
        augment: vary own shapes and their simulated scans in training.
        turn: give own shapes a random heading before they are scanned.
        views: simulated scans of each own shape outside training.
    """
    root = Path(path).absolute()
    scanning = Scanning(
        scan_points, TARGET_POINTS if target_points is None else target_points, up, augment, turn, views
    )
    if not root.exists():
        raise ValueError(f"{path} does not exist")
    if root.is_file():
        if root.suffix != ".npz":
            raise ValueError(f"{path} is one file; expected a folder of data, or an .npz of packed meshes")
        return open_shapes(root, {"all": root}, scanning)
    if is_mvp(root):
        return open_mvp(root, target_points)
    if is_shapenet(root):
        return open_shapenet(root)
    packed = {
        name: root / f"{name}.npz" for name in ("train", "val", "test") if (root / f"{name}.npz").is_file()
    }
    if packed:
        return open_shapes(root, packed, scanning)

    sources = split_folders(root) or {"all": root}
    if any(is_pcn_split(folder) for folder in sources.values()):
        if "all" in sources:
            raise ValueError(f"{path} is one split of PCN; name the folder that holds train/, val/ and test/")
        return open_pcn(root, sources, scan_points)
    if any(_has_scans(folder) for folder in sources.values()):
        for folder in sources.values():
            if not ((folder / "partial").is_dir() and (folder / "complete").is_dir()):
                raise ValueError(f"pairs need partial/ and complete/ in {folder}. Found: {contents(folder)}")
        return open_pairs(root, sources, scanning)

    for folder in sources.values():
        _refuse_nested_data(folder)
    if list(sources) == ["train"]:
        beside = {file.partition("/")[0] for file in point_files(root)} - {sources["train"].name}
        if beside:
            raise ValueError(
                f"{sources['train']} could be a split or a category, as there are shapes beside it: "
                f"{some(beside)}. Name that folder itself, or rename it"
            )
    if "all" in sources and not point_files(root):
        raise ValueError(f"no data recognised in {path}. Found: {contents(root)}. Expected {_EXPECTED}")
    return open_shapes(root, sources, scanning)


def _has_scans(folder: Path) -> bool:
    return any(entry.name.lower() in _SCAN_FOLDERS and entry.is_dir() for entry in folder.iterdir())


def _refuse_nested_data(folder: Path) -> None:
    """Taken as a heap of shapes, such a folder would train on its test split, or on scans as targets."""
    nested = []
    for parent, folders, _ in os.walk(folder):
        inner = Path(parent)
        folders[:] = [name for name in folders if not is_hidden(name)]
        if inner != folder and (
            split_folders(inner) or _has_scans(inner) or is_mvp(inner) or is_shapenet(inner)
        ):
            nested.append(str(inner))
            folders.clear()
    if nested:
        raise ValueError(
            f"{folder} holds data sets that have splits or scans of their own; name one of: {some(nested)}"
        )
