"""From a file's columns to a `Cloud` and back, with an account of what a format cannot hold."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from sumi_refiner.io.cloud import AXES, CHANNELS, NORMALS, Cloud, as_colours, excerpt

Column = tuple[str, np.ndarray]

# How other programs spell these, in lower case and without separators.
_SPELLINGS: dict[tuple[str, ...], list[Sequence[str]]] = {
    CHANNELS: [CHANNELS, "rgb", ("rf", "gf", "bf"), ("diffusered", "diffusegreen", "diffuseblue")],
    NORMALS: [NORMALS, ("normalx", "normaly", "normalz"), ("normals0", "normals1", "normals2")],
    ("generated",): [("generated",), ("scalargenerated",)],
}
_SAMPLE_ROWS = 10_000

# Parts of a cloud that a format may hold, as a note names them.
MARK, DEEP_COLOURS = "the mark on generated points", "colour depth beyond 8 bits"


def from_columns(columns: Sequence[Column]) -> Cloud:
    """A cloud of named (N,) or (N, K) columns, three of which are x, y and z in either case."""
    names = [name.lower() if values.ndim == 1 and is_numeric(values) else "" for name, values in columns]
    if not set(AXES) <= set(names):
        seen = excerpt(" ".join(name for name, _ in columns))
        raise ValueError(f"it needs fields named x, y and z that hold numbers, but has {seen}")
    axes = [names.index(axis) for axis in AXES]
    points = np.stack([columns[i][1] for i in axes], axis=1, dtype=np.float64)
    return with_attributes(points, [column for i, column in enumerate(columns) if i not in axes])


def with_attributes(points: np.ndarray, columns: Sequence[Column]) -> Cloud:
    """(N, 3) `points`, with the colours, normals, mark and other fields among their further `columns`."""
    scalar = [values.ndim == 1 and is_numeric(values) for _, values in columns]
    known = canonical_names([name if plain else "" for (name, _), plain in zip(columns, scalar, strict=True)])
    names = distinct((ours or name for ours, (name, _) in zip(known, columns, strict=True)), taken=AXES)
    fields = dict(zip(names, (values for _, values in columns), strict=True))

    colours = marks = None
    if set(CHANNELS) <= set(known):
        stored = np.stack([columns[known.index(name)][1] for name in CHANNELS], axis=1)
        colours = as_colours(stored)
        if tuple(fields)[:3] == CHANNELS and colours.dtype == np.uint8 and np.array_equal(colours, stored):
            fields = dict(list(fields.items())[3:])
    if "generated" in known and np.isin(columns[known.index("generated")][1], (0, 1)).all():
        marks = fields.pop(names[known.index("generated")]).astype(bool)
    return Cloud(points, colours, generated=marks, fields=fields)


def canonical_names(names: Sequence[str]) -> list[str]:
    """The names, with those of colours, normals and the mark spelt our way."""
    names, plain = list(names), [re.sub(r"[\s_:.]", "", name.lower()) for name in names]
    for ours, spellings in _SPELLINGS.items():
        if theirs := next((group for group in spellings if set(group) <= set(plain)), None):
            for name, spelt in zip(ours, theirs, strict=True):
                names[plain.index(spelt)] = name
    return names


def conventional_names(columns: Sequence[np.ndarray], names: Sequence[str]) -> list[str]:
    """Rename those unnamed (N,) columns that can only be normals, or only colours."""
    names, colour_starts = list(names), []
    for start in range(len(columns) - 2):
        if not all(map(is_numeric, columns[start : start + 3])) or names[start] in NORMALS:
            continue
        stride = len(columns[start]) // _SAMPLE_ROWS + 1
        triple = np.stack([column[::stride] for column in columns[start : start + 3]], 1, dtype=np.float64)
        triple = triple[np.isfinite(triple).all(axis=1) & triple.any(axis=1)]
        if not len(triple):
            continue
        if np.allclose(np.linalg.norm(triple, axis=1), 1, atol=0.01) and NORMALS[0] not in names:
            names[start : start + 3] = NORMALS
        elif triple.min() >= 0 and triple.max() <= (255 if (triple == np.rint(triple)).all() else 1):
            colour_starts.append(start)
    colour_starts = [start for start in colour_starts if not set(NORMALS) & set(names[start : start + 3])]
    if len(colour_starts) == 2 and np.isin(columns[colour_starts[0] + 3], (0, 255)).all():
        names[colour_starts[0] + 3] = "alpha"
        colour_starts.pop()
    if len(colour_starts) == 1:
        names[colour_starts[0] : colour_starts[0] + 3] = CHANNELS
    return names


def unnamed(position: int) -> str:
    """The name of the column at a zero-based `position` of a file that gives it none."""
    return f"column{position + 1}"


def to_columns(cloud: Cloud, *, flat: bool = True) -> dict[str, np.ndarray]:
    """Coordinates, colours, fields and the mark by name. If `flat`, an (N, K) field becomes K columns."""
    columns: list[Column] = list(zip(AXES, cloud.points.T, strict=True))
    if (colours := cloud.byte_colours()) is not None and CHANNELS[0] not in cloud.fields:
        columns += zip(CHANNELS, colours.T, strict=True)
    for name, values in cloud.fields.items():
        values = values.view(np.uint8) if values.dtype == bool else values
        if values.ndim > 1 and flat:
            columns += [(f"{name}_{i}", column) for i, column in enumerate(values.T)]
        else:
            columns.append((name, values))
    mark = {} if cloud.generated is None else {"generated": cloud.generated.astype(np.uint8)}
    names = distinct((name for name, _ in columns), taken=mark)
    return dict(zip(names, (values for _, values in columns), strict=True)) | mark


def numeric_columns(cloud: Cloud, *, flat: bool = True) -> tuple[dict[str, np.ndarray], list[str]]:
    """For a binary format: the columns of numbers under one-word names, and the names of those of text."""
    fields = {name: values for name, values in cloud.fields.items() if is_numeric(values)}
    text = [name for name in cloud.fields if name not in fields]
    if cloud.colours is not None:
        fields = {name: values for name, values in fields.items() if name not in CHANNELS}
    columns = to_columns(replace(cloud, fields=fields), flat=flat)
    words = (re.sub(r"[^!-~]+", "_", name).strip("_") or "field" for name in columns)
    return dict(zip(distinct(words), columns.values(), strict=True)), text


def not_kept(cloud: Cloud, holds: Collection[str], fields: Iterable[str] = ()) -> list[str]:
    """A note, unless all is kept, for a format that `holds` the parts named below and loses `fields`."""
    colours, marks, header = cloud.colours, cloud.generated, cloud.las_header
    deep = colours is not None and colours.itemsize > 1 and (colours % 256).any() and (colours % 257).any()
    records = [] if header is None else [*header.vlrs, *(header.evlrs or [])]
    parts = {
        "colours": colours is not None,
        DEEP_COLOURS: deep and "colours" in holds,
        "faces": cloud.triangles is not None,
        MARK: marks is not None and marks.any() and not marks.all(),
        "the viewpoint": cloud.viewpoint is not None,
        "the coordinate system": any(record.user_id in ("LASF_Projection", "liblas") for record in records),
        "the archive's other arrays": bool(getattr(cloud.layout, "other_arrays", None)),
    }
    lost = [part for part, present in parts.items() if present and part not in holds]
    lost += ["normals" if name in NORMALS else name for name in fields]
    lost += cloud.unread
    return [f"not kept: {', '.join(dict.fromkeys(lost))}"] if lost else []


def is_numeric(values: np.ndarray) -> bool:
    return values.dtype.kind in "fiub"


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names, with a number added to each that repeats an earlier or a `taken` one."""
    used, result = set(taken), []
    for position, name in enumerate(names):
        while name in used:
            name = f"{name}_{position + 1}"
        used.add(name)
        result.append(name)
    return result
