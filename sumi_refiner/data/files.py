"""A data folder's splits, and the pairing of its partial files with its complete ones."""

from pathlib import Path

from sumi_refiner.io.folders import files_by_name, is_hidden, some

_SPLIT_FOLDERS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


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


def paired_files(folder: Path) -> dict[str, list[str]]:
    """Map each file of `folder`/complete to its scans: partial/NAME.*, or every file of partial/NAME/."""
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
