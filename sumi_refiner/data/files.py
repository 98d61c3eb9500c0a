"""A data folder's splits, and the pairing of its partial files with its complete ones."""

import os
import re
from pathlib import Path

from sumi_refiner.data.kitti import SCAN_NAME
from sumi_refiner.io.folders import files_by_name, is_hidden, some

_SPLIT_FOLDERS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
# Only partial/ is read, but none of these must pass for a category of complete shapes.
_SCAN_FOLDERS = {"partial", "partials", "incomplete", "input"}
# Nor must a folder with one of these words in its name.
_ROLES = {
    *("partial", "partials", "incomplete", "inputs", "pred", "preds", "prediction", "predictions"),
    *("bbox", "bboxes", "tracklets", "velodyne", "calib", "annotations"),
}
# Beside another folder, these are the truth for what that one holds.
_TRUTH_FOLDERS = {"complete", "gt", "truth", "groundtruth", "ground_truth", "target", "targets"}


def split_folders(root: Path) -> dict[str, Path]:
    """Return the train, val and test folders directly inside `root`."""
    found: dict[str, Path] = {}
    for folder in sorted(root.iterdir()):
        split = _SPLIT_FOLDERS.get(folder.name.lower())
        if split is not None and folder.is_dir():
            if split in found:
                raise ValueError(f"{root} has two {split} splits: {found[split].name} and {folder.name}")
            found[split] = folder
    return found


def has_scans(folder: Path) -> bool:
    return any(entry.name.lower() in _SCAN_FOLDERS and entry.is_dir() for entry in folder.iterdir())


def check_only_shapes(folder: Path) -> None:
    """Refuse a layout that, taken as categories of shapes, would give scans or labels as targets."""
    if has_scans(folder):
        raise ValueError(f"{folder} holds scans, but the other splits hold complete shapes alone")
    nested, others = [], []
    for parent, folders, files in os.walk(folder):
        inner = Path(parent)
        folders[:] = [name for name in folders if not is_hidden(name)]
        if any(SCAN_NAME.fullmatch(file.partition(".")[0]) for file in files):
            raise ValueError(f"{inner} is part of KITTI; name the folder that holds its cars/ and bboxes/")
        if inner != folder and (split_folders(inner) or has_scans(inner) or _is_benchmark(folders + files)):
            nested.append(str(inner))
            folders.clear()
        for name in folders:
            is_truth = name.lower() in _TRUTH_FOLDERS and len(folders) > 1
            if is_truth or _ROLES & set(re.findall("[a-z]+", name.lower())):
                others.append(f"{(inner / name).relative_to(folder)}/")
    if nested:
        raise ValueError(
            f"{folder} holds data sets that have splits or scans of their own; name one of: {some(nested)}"
        )
    if others:
        raise ValueError(
            f"{folder} is in no known layout: {some(others)} is not a category of complete shapes. "
            "Pairs go in partial/ and complete/; if it is a category, rename it"
        )


def _is_benchmark(names: list[str]) -> bool:
    return any(name == "shapenet_pc" or re.fullmatch(r"mvp_.*\.h5", name.lower()) for name in names)


def check_pairs(folder: Path) -> None:
    if not ((folder / "partial").is_dir() and (folder / "complete").is_dir()):
        raise ValueError(f"pairs need partial/ and complete/ in {folder}. Found: {contents(folder)}")


def paired_files(folder: Path) -> dict[str, list[str]]:
    """Map each file of `folder`/complete to its scans: partial/NAME.*, or every file of partial/NAME/."""
    check_pairs(folder)
    complete = files_by_name(folder / "complete")
    scans: dict[str, list[str]] = {file: [] for file in complete.values()}
    for name, file in files_by_name(folder / "partial").items():
        owner = complete.get(name) or complete.get(name.rpartition("/")[0])
        if owner is None:
            raise ValueError(
                f"{folder / 'partial' / file} has no complete shape: complete/NAME.* goes with "
                "partial/NAME.* or with the files of partial/NAME/"
            )
        scans[owner].append(file)
    unscanned = [file for file, views in scans.items() if not views]
    if unscanned:
        raise ValueError(f"{folder / 'partial'} has no scan of: {some(unscanned)}")
    return scans


def contents(folder: Path) -> str:
    """Say what a folder holds, for a message."""
    return some(entry.name + "/" * entry.is_dir() for entry in folder.iterdir() if not is_hidden(entry.name))
