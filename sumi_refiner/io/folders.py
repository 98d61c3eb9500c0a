"""Finding the point and mesh files of a folder."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from sumi_refiner.io import READ_SUFFIXES

# Text files that come with a data set.
_PAPERWORK = {f"{name}.txt" for name in ("readme", "license", "licence", "notice", "notices", "credits")}
_UNREADABLE_3D_SUFFIXES = (
    ".3ds", ".3mf", ".blend", ".dae", ".e57", ".fbx", ".glb", ".gltf", ".ptx", ".step", ".stp", ".usdz",
    ".vtk", ".vtp",
)  # fmt: skip


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_scan(file: str) -> bool:
    """Whether a relative path names points or a mesh, even in a format that cannot be read."""
    name = file.rpartition("/")[2].lower()
    return name.endswith(READ_SUFFIXES + _UNREADABLE_3D_SUFFIXES) and name not in _PAPERWORK


def all_files(folder: Path, *, skipping: Path | None = None) -> list[str]:
    """Return the visible files below `folder`, as sorted relative paths with forward slashes."""

    def below(path: str, prefix: str, closed: set[str]) -> Iterator[str]:
        with os.scandir(path) as scan:
            entries = [entry for entry in scan if not is_hidden(entry.name)]
        for entry in entries:
            if not entry.is_dir():
                yield prefix + entry.name
            elif (real := os.path.realpath(entry)) not in closed:
                yield from below(entry.path, f"{prefix}{entry.name}/", closed | {real})

    # A link to a folder above, or to one that leads here, would be followed without end.
    root = folder.resolve()
    closed = [root, *root.parents, *([skipping.resolve()] if skipping else [])]
    return sorted(below(str(folder), "", set(map(str, closed))))


def point_files(folder: Path) -> list[str]:
    """Return those of `all_files` that can be read, and warn of 3D files that cannot."""
    scans = list(filter(is_scan, all_files(folder)))
    if unreadable := [file for file in scans if not file.lower().endswith(READ_SUFFIXES)]:
        warnings.warn(
            f"leaving out files of {folder} in formats that cannot be read: {some(unreadable)}", stacklevel=2
        )
    return [file for file in scans if file.lower().endswith(READ_SUFFIXES)]


def without_suffix(file: str) -> str:
    return file.rpartition(".")[0]


def files_by_name(folder: Path) -> dict[str, str]:
    """Return the readable files below `folder` by their relative path without its suffix."""
    files: dict[str, str] = {}
    for file in point_files(folder):
        first = files.setdefault(without_suffix(file), file)
        if first != file:
            raise ValueError(f"{folder} has both {first} and {file}; keep one of them")
    return files


def some(names: Iterable[str], most: int = 6) -> str:
    """List the first few of `names` for a message."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - most:,} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + rest if ordered else "nothing"
