"""Finding the point and mesh files of a folder."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from sumi_refiner.io import READ_SUFFIXES

_NOT_SHAPES = {"readme", "license", "licence", "notice", "notices", "credits"}
_OTHER_3D_SUFFIXES = {".3ds", ".blend", ".dae", ".e57", ".fbx", ".glb", ".gltf", ".step", ".stp", ".usdz"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def point_files(folder: Path) -> list[str]:
    """Return the readable files below `folder`, as sorted relative paths with forward slashes."""
    found, unreadable = [], []
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        folders[:] = [name for name in folders if not is_hidden(name)]
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        for name in names:
            stem, dot, ending = name.lower().rpartition(".")
            if is_hidden(name) or stem in _NOT_SHAPES:
                continue
            if dot + ending in READ_SUFFIXES:
                found.append(prefix + name)
            elif dot + ending in _OTHER_3D_SUFFIXES:
                unreadable.append(prefix + name)
    if unreadable:
        warnings.warn(
            f"leaving out files of {folder} in formats that cannot be read: {some(unreadable)}", stacklevel=2
        )
    return sorted(found)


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


def _raise(error: OSError) -> None:
    raise error
