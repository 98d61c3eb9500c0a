"""Bare float32 rows in a .bin file, as KITTI and nuScenes store their scans."""

from pathlib import Path

import numpy as np

from sumi_refiner.io._columns import names_each
from sumi_refiner.io._fields import from_columns
from sumi_refiner.io.cloud import Cloud, check_limit

_KITTI = ["x", "y", "z", "intensity"]
_NUSCENES = [*_KITTI, "ring"]
_WIDTHS = range(3, 9)
_SAMPLE_VALUES = 84_000  # a multiple of every width
_REMEDY = "name each float32 of a row, as in --columns x,y,z or --columns x,y,z,intensity,ring"


def read(path: Path, columns: list[str] | None = None) -> Cloud:
    if columns and not names_each(columns):
        raise ValueError(f"it has no header to give the width of its rows; {_REMEDY}")
    names = columns or (_NUSCENES if path.name.lower().endswith(".pcd.bin") else _KITTI)
    count, rest = divmod(path.stat().st_size, 4 * len(names))
    layout = f"another layout than rows of {', '.join(names)}"
    if rest:
        raise ValueError(f"it is truncated or has {layout}; if so, {_REMEDY}")
    check_limit(count)
    rows = np.fromfile(path, "<f4").reshape(count, -1)
    if not columns and not _has_these_rows(rows):
        raise ValueError(f"it may have {layout}; {_REMEDY}")
    return from_columns(list(zip(names, rows.T, strict=True)))


def _has_these_rows(rows: np.ndarray) -> bool:
    """Whether the values bear out the width of (N, W) `rows`, since nothing in the file states it.

    At the right width each column has values of its own. At a wrong one, every column is the same mixture.
    """
    width = rows.shape[1]
    values = np.nan_to_num(rows.ravel()[:_SAMPLE_VALUES], posinf=0, neginf=0)
    sample = values.reshape(-1, width)
    if (sample[:, 3:] < 0).mean() > 0.01 or np.abs(sample[:, :3]).max() > 1e8:
        return False
    ordered = np.sort(values)
    ranks = (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2
    # How far each value is from the middle as well, for columns that differ only in their spread.
    traits = np.stack([ranks, np.abs(ranks - ranks.mean())], axis=1)
    traits = (traits - traits.mean(axis=0)) / traits.std(axis=0).clip(1e-9)

    def explained(candidate: int) -> float:
        return np.square(traits.reshape(-1, candidate, 2).mean(axis=0)).sum() / candidate

    # A multiple of the right width explains as much as it does.
    rivals = [
        explained(w) / (2 if w % width == 0 else 1) for w in _WIDTHS if w != width and rows.size % w == 0
    ]
    beyond_chance = explained(width) > 30 / len(values) or np.ptp(sample[:, 3]) == 0
    return not rivals or (beyond_chance and explained(width) >= max(rivals))
