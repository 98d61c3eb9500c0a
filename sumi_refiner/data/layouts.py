"""Recognising a benchmark or a user's own data from its folder."""

import os
from pathlib import Path
from typing import Any

from sumi_refiner.data.files import check_only_shapes, check_pairs, contents, has_scans, split_folders
from sumi_refiner.data.kitti import is_kitti, open_kitti
from sumi_refiner.data.mvp import is_mvp, open_mvp
from sumi_refiner.data.own import Scanning, open_pairs, open_shapes
from sumi_refiner.data.pcn import is_pcn_split, open_pcn
from sumi_refiner.data.projected import is_projected, open_projected
from sumi_refiner.data.shapenet import is_shapenet, lists_folder, open_shapenet
from sumi_refiner.data.splits import Data
from sumi_refiner.io import READ_SUFFIXES
from sumi_refiner.io.folders import point_files, some

_DEFAULTS = {
    "scan_points": 2048,
    "target_points": 16384,
    "up": "y",
    "augment": True,
    "turn": True,
    "views": 4,
}
# The options that a kind of data cannot follow, each with the value that describes it as it is.
_PAIRS = {"augment": False, "turn": False, "views": 1}
_PCN = {"target_points": 16384, "up": "y", "turn": False, "views": 1}
_MVP = _PAIRS | {"scan_points": 2048, "up": "y"}
_SHAPENET = _MVP | {"target_points": 8192, "views": None}
_PROJECTED = _PCN | {"target_points": 8192}
_KITTI = _PAIRS | {"target_points": None, "up": "y"}
_EXPECTED = (
    "PCN (train/, val/ and test/, each with partial/ and complete/), ShapeNet-55/34 (shapenet_pc/ and its "
    "lists), MVP (mvp_test_input.h5 or MVP_Test_CP.h5), KITTI (cars/ and bboxes/), "
    "partial/ and complete/ folders of pairs, "
    f"packed meshes (train.npz), or meshes and complete clouds ({', '.join(sorted(READ_SUFFIXES))})"
)


def open_data(
    path: str | os.PathLike[str],
    *,
    scan_points: int | None = None,
    target_points: int | None = None,
    up: str | None = None,
    augment: bool | None = None,
    turn: bool | None = None,
    views: int | None = None,
) -> Data:
    """Recognise the data at `path`; its `.train`, `.val` and `.test` are datasets.

    An option that the data cannot follow is refused.

    Args:
        scan_points: rows of a partial cloud of own data, PCN, Projected-ShapeNet or KITTI; 2,048 by default.
        target_points: points of a target of own data, 16,384 by default; on MVP, the density.
        up: the axis that points up in own data, "y" by default.
        augment: in training, vary own shapes and their simulated scans, and mirror those of PCN and
            Projected-ShapeNet. On by default.
        turn: give own shapes a random heading before they are scanned. On by default.
        views: simulated scans of each own shape outside training, 4 by default.
    """
    asked = dict(zip(_DEFAULTS, (scan_points, target_points, up, augment, turn, views), strict=True))
    given: dict[str, Any] = {name: value for name, value in asked.items() if value is not None}
    options: dict[str, Any] = _DEFAULTS | given
    data, fixed = _recognise(Path(path), Scanning(**options), target_points)
    if refused := [f"{name}={given[name]}" for name in given if given[name] != fixed.get(name, given[name])]:
        raise ValueError(
            f"{path} has the layout of {data.protocol.name}, whose samples are used as they are stored, "
            f"so {' and '.join(refused)} cannot be followed"
        )
    data.options = {name: value for name, value in options.items() if name not in fixed} | data.options
    return data


def _recognise(path: Path, scanning: Scanning, density: int | None) -> tuple[Data, dict[str, Any]]:
    """Open the data, and say which options it cannot follow."""
    root = path.absolute()
    if not root.exists():
        raise ValueError(f"{path} does not exist")
    if root.is_file():
        if root.suffix != ".npz":
            raise ValueError(f"{path} is one file; expected a folder of data, or an .npz of packed meshes")
        return open_shapes(root, {"all": root}, scanning), {}
    if is_mvp(root):
        return open_mvp(root, density), _MVP
    if is_shapenet(root):
        lists = lists_folder(root)
        if is_projected(lists):
            return open_projected(lists, scanning.scan_points, scanning.augment), _PROJECTED
        return open_shapenet(lists), _SHAPENET
    if is_kitti(root):
        return open_kitti(root, scanning.scan_points), _KITTI
    packed = {
        name: root / f"{name}.npz" for name in ("train", "val", "test") if (root / f"{name}.npz").is_file()
    }
    if packed:
        return open_shapes(root, packed, scanning), {}

    sources = split_folders(root) or {"all": root}
    # Training never opens the test split, so that has a say only where it is alone.
    deciding = [folder for name, folder in sources.items() if name != "test"] or [sources["test"]]
    if any(map(is_pcn_split, deciding)):
        if "all" in sources:
            raise ValueError(f"{path} is one split of PCN; name the folder that holds train/, val/ and test/")
        return open_pcn(root, sources, scanning.scan_points, scanning.augment), _PCN
    if any(map(has_scans, deciding)):
        for folder in deciding:
            check_pairs(folder)
        return open_pairs(root, sources, scanning), _PAIRS

    for folder in deciding:
        check_only_shapes(folder)
    if list(sources) == ["train"]:
        beside = {file.partition("/")[0] for file in point_files(root)} - {sources["train"].name}
        if beside:
            raise ValueError(
                f"{sources['train']} could be a split or a category, as there are shapes beside it: "
                f"{some(beside)}. Name that folder itself, or rename it"
            )
    if "all" in sources and not point_files(root):
        raise ValueError(f"no data recognised in {path}. Found: {contents(root)}. Expected {_EXPECTED}")
    return open_shapes(root, sources, scanning), {}
