"""What a point file holds, and the rules that every format shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

MAX_POINTS = 50_000_000
MAX_BYTES = 4 * 2**30
GENERATED_COLOUR = (250, 160, 60)

AXES = ("x", "y", "z")
CHANNELS = ("red", "green", "blue")
NORMALS = ("nx", "ny", "nz")
# A completion's field, and its name beside a scanner's own.
CONFIDENCE, OUR_CONFIDENCE = "confidence", "surface_confidence"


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
    """(N,) bool: the points that were not measured."""
    las_header: Any = None
    """The header of the LAS file that the points came from, for its grid and coordinate system."""
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Every further (N,) or (N, K) value, by the file's name for it. Normals are always nx, ny and nz.

    Where `colours` would not restore a table's own colour columns, those are here too: red, green and blue.
    """
    viewpoint: tuple[float, ...] | None = None
    """The sensor's pose in a PCD file: x, y and z, then a quaternion with w first."""
    decimal: bool = False
    """Whether the file held decimal digits, as text and LAS do, rather than binary floats."""
    layout: Any = None
    """How the file was arranged, which the writer of the same format follows."""
    unread: tuple[str, ...] = ()
    """What else the file held, such as a texture."""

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
            fields={name: values[keep] for name, values in self.fields.items()},
        )

    def finite(self) -> "Cloud":
        """Without the rows that have a NaN or infinite coordinate."""
        finite = np.isfinite(self.points)
        return self if finite.all() else self.select(finite.all(axis=1))

    def evidence(self) -> np.ndarray:
        """(N,) bool: the rows that show the object, being neither generated nor withheld by a LAS file."""
        usable = np.ones(len(self.points), bool)
        if "withheld" in self.fields:
            usable = self.fields["withheld"] != 1
        # Photogrammetry may mark a whole LAS file as synthetic.
        if self.generated is None or self.generated[usable].all():
            return usable
        return usable & ~self.generated

    def with_generated(
        self, points: np.ndarray, colours: np.ndarray | None = None, fields: Mapping[str, np.ndarray] = {}
    ) -> "Cloud":
        """These rows, then (M, 3) `points`, marked.

        In a coloured cloud they get (M, 3) `colours` of its type, or else orange. They get the (M,) values
        in `fields`, and blanks in the cloud's other fields.
        """

        def extended(values: np.ndarray, filler: Any) -> np.ndarray:
            return np.concatenate([values, np.full((len(points), *values.shape[1:]), filler, values.dtype)])

        white = 255 if self.colours is None else np.iinfo(self.colours.dtype).max
        paint = np.multiply([GENERATED_COLOUR], white // 255) if colours is None else colours

        def filler(name: str, values: np.ndarray) -> Any:
            if values.dtype.kind not in "fiub":
                return ""
            if self.colours is None or name not in (*CHANNELS, "alpha"):
                return fields.get(name, 0)
            if name == "alpha":
                return full_scale(values)
            scale = full_scale(np.stack([self.fields[channel] for channel in CHANNELS]))
            return paint[:, CHANNELS.index(name)].astype(np.float64) * scale / white

        marks = np.zeros(len(self.points), bool) if self.generated is None else self.generated
        return replace(
            self,
            points=np.concatenate([self.points, points]),
            colours=None if self.colours is None else extended(self.colours, paint),
            generated=extended(marks, True),
            fields={name: extended(values, filler(name, values)) for name, values in self.fields.items()},
        )

    def byte_colours(self) -> np.ndarray | None:
        """The colours as (N, 3) uint8."""
        if self.colours is None or self.colours.dtype == np.uint8:
            return self.colours
        return (self.colours >> 8).astype(np.uint8)


def full_scale(values: np.ndarray) -> int:
    """The value of white among colours stored as fractions, bytes or 16-bit numbers."""
    brightest = np.nan_to_num(values).max(initial=0)
    return 1 if values.dtype.kind == "f" and brightest <= 1 else 255 if brightest <= 255 else 65535


def as_colours(values: np.ndarray) -> np.ndarray:
    """Turn (N, 3) fractions, bytes or 16-bit values into uint8 or uint16."""
    if values.dtype == np.uint8:
        return values
    white = full_scale(values)
    if values.dtype.kind == "f":
        values = np.rint(np.nan_to_num(values) * (255 if white == 1 else 1)).clip(max=65535)
    return values.clip(min=0).astype(np.uint16 if white > 255 else np.uint8, copy=False)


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


def undercounted(claimed: int, what: str = "points") -> ValueError:
    return damaged(f"it holds more than the {claimed:,} {what} that its header counts")


def damaged(problem: str) -> ValueError:
    return ValueError(f"it is damaged ({problem}); copy or export it again")


def excerpt(text: str) -> str:
    """Text from a file, made short and printable for a message."""
    text = text.strip()
    return repr(text if len(text) <= 60 else text[:60] + "...")
