"""What a point file holds, and the rules that every format shares."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

MAX_POINTS = 50_000_000
MAX_BYTES = 4 * 2**30
GENERATED_COLOUR = (250, 160, 60)

_COLOUR_NAMES = (("red", "green", "blue"), ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue"))


@dataclass(frozen=True)
class Cloud:
    """The contents of a point or mesh file, row for row."""

    points: np.ndarray
    """(N, 3) float64."""
    colours: np.ndarray | None = None
    """(N, 3) uint8, or uint16 where the file has more than eight bits a channel."""
    triangles: np.ndarray | None = None
    """(F, 3) int64 rows of `points`."""
    generated: np.ndarray | None = None
    """(N,) bool: the points that were not measured. It is written, never read."""
    las_header: Any = None
    """The header of the LAS file that the points came from, for its grid and coordinate system."""

    def select(self, keep: np.ndarray) -> "Cloud":
        """The rows where the (N,) mask `keep` is true, and the triangles that use no other row."""
        if keep.all():
            return self
        triangles = self.triangles
        if triangles is not None:
            triangles = (np.cumsum(keep) - 1)[triangles[keep[triangles].all(axis=1)]]
        return replace(
            self,
            points=self.points[keep],
            colours=None if self.colours is None else self.colours[keep],
            triangles=triangles if triangles is not None and len(triangles) else None,
            generated=None if self.generated is None else self.generated[keep],
        )

    def finite(self) -> "Cloud":
        """Without the rows that have a NaN or infinite coordinate."""
        finite = np.isfinite(self.points)
        return self if finite.all() else self.select(finite.all(axis=1))

    def byte_colours(self) -> np.ndarray | None:
        """The colours as (N, 3) uint8."""
        if self.colours is None or self.colours.dtype == np.uint8:
            return self.colours
        return (self.colours >> 8).astype(np.uint8)

    def columns(self) -> dict[str, np.ndarray]:
        """The (N,) columns that a file with named fields stores: the inverse of `from_columns`."""
        columns = dict(zip("xyz", self.points.T, strict=True))
        if (colours := self.byte_colours()) is not None:
            columns.update(zip(_COLOUR_NAMES[0], colours.T, strict=True))
        if self.generated is not None:
            columns["generated"] = self.generated.astype(np.uint8)
        return columns


def from_columns(columns: Mapping[str, np.ndarray]) -> Cloud:
    """Find the coordinates and colours among (N,) columns with lower-case names."""
    if not {"x", "y", "z"} <= columns.keys():
        raise ValueError(f"it needs fields named x, y and z, but has {excerpt(' '.join(columns))}")
    points = np.stack([columns[axis] for axis in "xyz"], axis=1, dtype=np.float64)
    for names in _COLOUR_NAMES:
        if set(names) <= columns.keys():
            return Cloud(points, as_colours(np.stack([columns[name] for name in names], axis=1)))
    return Cloud(points)


def as_colours(values: np.ndarray) -> np.ndarray:
    """Turn (N, 3) fractions, bytes or 16-bit values into uint8 or uint16."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "f":
        values = np.nan_to_num(values)
        values = np.rint(values * 255 if values.max(initial=0) <= 1 else values)
    return (
        values.astype(np.int64).clip(0, 65535).astype(np.uint16 if values.max(initial=0) > 255 else np.uint8)
    )


def colour_runs(extra: np.ndarray) -> list[int]:
    """Where three adjacent columns of an unnamed (N, C) table look like colours, and not like normals."""
    with np.errstate(all="ignore"):
        in_bytes = (extra == np.rint(extra)) & (extra >= 0) & (extra <= 255)
        in_fractions = (extra >= 0) & (extra <= 1)
        return [
            start
            for start in range(extra.shape[1] - 2)
            if (in_bytes[:, start : start + 3].all() or in_fractions[:, start : start + 3].all())
            and extra[:, start : start + 3].any()
            and not np.allclose(np.linalg.norm(extra[:, start : start + 3], axis=1), 1, atol=0.01)
        ]


def fan_triangles(sizes: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Cut polygons of (P,) `sizes`, whose vertex numbers follow one another in `corners`, into (F, 3)."""
    sizes = sizes.astype(np.int64)
    fans = np.maximum(sizes - 2, 0)
    first = np.repeat(np.cumsum(sizes) - sizes, fans)
    step = np.arange(fans.sum()) - np.repeat(np.cumsum(fans) - fans, fans)
    return corners.astype(np.int64)[np.stack([first, first + step + 1, first + step + 2], axis=1)]


def check_limit(count: int) -> None:
    if count > MAX_POINTS:
        raise ValueError(
            f"its {count:,} points are past the limit of {MAX_POINTS:,}; crop it to one object or thin it"
        )


def check_whole(claimed: int, held: int, what: str = "points") -> None:
    """Refuse a header that promises more than the file holds. Call it before allocating."""
    if claimed > held:
        raise ValueError(
            f"it is truncated: the header promises {claimed:,} {what}, "
            f"but it holds at most {max(held, 0):,}; copy or export it again"
        )


def damaged(problem: str) -> ValueError:
    return ValueError(f"it is damaged ({problem}); copy or export it again")


def excerpt(text: str) -> str:
    """Text from a file, made short and printable for a message."""
    text = text.strip()
    return repr(text if len(text) <= 60 else text[:60] + "...")
