"""OBJ, OFF and STL files. Vertices are kept as stored: never merged, dropped or reordered."""

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np

from sumi_refiner.io._fields import from_columns
from sumi_refiner.io._records import check_end, number_or_nan
from sumi_refiner.io.cloud import (
    AXES,
    CHANNELS,
    NORMALS,
    Cloud,
    as_colours,
    check_limit,
    check_whole,
    damaged,
    excerpt,
    fan_triangles,
    undercounted,
)
from sumi_refiner.io.text import open_text

_STL_HEADER, _STL_TRIANGLE = 84, 50  # bytes
_OBJ_EXTRAS = {"vt": "texture coordinates", "usemtl": "materials", "l": "lines"}


def read_obj(path: Path) -> Cloud:
    """Read here because trimesh repeats the vertices for each material and misplaces relative indices."""
    coordinates: list[float] = []
    colours: list[float] = []
    normals: list[float] = []
    corners: list[str] = []
    sizes: list[int] = []
    counts: list[int] = []  # of the vertices before each face
    unread: dict[str, None] = {}
    for line in _text(path).replace("\\\n", " ").split("\n"):
        try:
            match line.partition("#")[0].split():
                case ["v", *words]:
                    x, y, z = map(float, words[:3])
                    coordinates += (x, y, z)
                    colours += map(number_or_nan, words[3:6]) if len(words) >= 6 else ()
                case ["f", *words]:
                    corners += words
                    sizes.append(len(words))
                    counts.append(len(coordinates) // 3)
                case ["vn", *words]:
                    normals += map(number_or_nan, (*words, "", "", "")[:3])
                case ["vt" | "usemtl" | "l" as keyword, *_]:
                    unread[_OBJ_EXTRAS[keyword]] = None
        except ValueError as error:
            raise damaged(f"it has the line {excerpt(line)}") from error
    try:
        numbers = np.array([corner.partition("/")[0] for corner in corners], np.int64)
    except (ValueError, OverflowError) as error:
        raise damaged("a face has a corner that is not a vertex's number") from error
    # Numbers start at 1, and a negative one counts back from the latest vertex.
    rows = np.where(numbers >= 0, numbers - 1, np.repeat(counts, sizes) + numbers)
    cloud = Cloud(
        np.reshape(coordinates, (-1, 3)), triangles=fan_triangles(np.array(sizes), rows), decimal=True
    )
    if colours and len(colours) == len(coordinates):
        cloud = replace(cloud, colours=as_colours(np.reshape(colours, (-1, 3))))
    elif colours:
        unread["the colours that only some vertices have"] = None
    # A normal belongs to a corner of a face, and is a vertex's own only where their numbers agree.
    if len(normals) == len(coordinates) and all(c.partition("/")[0] == c.rpartition("/")[2] for c in corners):
        cloud = replace(cloud, fields=dict(zip(NORMALS, np.reshape(normals, (-1, 3)).T, strict=True)))
    elif normals:
        unread["the faces' normals"] = None
    return replace(cloud, unread=tuple(unread))


def read_off(path: Path) -> Cloud:
    """Read here because trimesh drops the vertices' colours and normals."""
    text = re.sub("#.*", "", _text(path))
    header = re.match(r"\s*((?:ST)?C?N?|NC)OFF\s*(\d{1,18})\s+(\d{1,18})", text)
    if header is None:
        raise ValueError("it is not an OFF file, which starts with 'OFF' and two counts; check its extension")
    prefix, vertices, faces = header[1], int(header[2]), int(header[3])
    lines = [line for line in text[header.end() :].split("\n")[1:] if line.strip()]
    check_whole(vertices + faces, len(lines), "vertices and faces")
    check_limit(vertices)
    if len(lines) > vertices + faces and len(lines[vertices + faces].split()) >= 3:
        raise undercounted(vertices + faces, "vertices and faces")
    if not vertices:
        return Cloud(np.empty((0, 3)))
    width, textured = len(lines[0].split()), "ST" in prefix
    names = [*AXES, *NORMALS * ("N" in prefix), *(*CHANNELS, "alpha") * ("C" in prefix)]
    names = names[: max(3, width - 2 * textured)]
    try:
        spare: dict = dict.fromkeys(range(3, len(names)), number_or_nan)
        rows = np.loadtxt(
            lines[:vertices], usecols=range(len(names)), converters=spare, ndmin=2, encoding=None
        )
        polygons = [line.split() for line in lines[vertices : vertices + faces]]
        sizes = np.array([words[0] for words in polygons], np.int64)
        corners = np.array([word for words in polygons for word in words[1 : 1 + int(words[0])]], np.int64)
    except (ValueError, OverflowError) as error:
        raise damaged(excerpt(str(error))) from error
    if sizes.min(initial=0) < 0 or sizes.sum() != len(corners):
        raise damaged("a face has fewer corners than it says")
    unread = {
        "the faces' colours": sum(map(len, polygons)) > len(corners) + faces,
        "texture coordinates" if textured else "the vertices' further values": width > len(names),
    }
    return replace(
        from_columns(list(zip(names, rows.T, strict=True))),
        triangles=fan_triangles(sizes, corners),
        decimal=True,
        unread=tuple(part for part, present in unread.items() if present),
    )


def read_stl(path: Path) -> Cloud:
    from trimesh.exchange.stl import load_stl_ascii, load_stl_binary

    data = path.read_bytes()
    # A binary file may start with "solid" too, but its count of triangles always has a zero byte.
    if b"\0" not in data[:_STL_HEADER]:
        text = data.decode("utf-8-sig", errors="replace").lower()
        if "endsolid" not in text[-1024:]:
            raise ValueError("it is truncated or not an STL file: no 'endsolid' ends it; export it again")
        # Without the normals: trimesh logs a traceback for a broken one, such as Windows' 1.#IND.
        return replace(_through_trimesh(load_stl_ascii, re.sub("normal.*", "", text).encode()), decimal=True)
    count = int.from_bytes(data[_STL_HEADER - 4 : _STL_HEADER], "little")
    check_whole(count, (len(data) - _STL_HEADER) // _STL_TRIANGLE, "triangles")
    check_limit(3 * count)
    check_end(BytesIO(data[_STL_HEADER + count * _STL_TRIANGLE :]), 3 * count, _STL_TRIANGLE)
    # trimesh refuses trailing bytes, and guesses the encoding of the 80 that exporters fill with anything.
    return _through_trimesh(load_stl_binary, bytes(80) + data[80 : _STL_HEADER + count * _STL_TRIANGLE])


def _text(path: Path) -> str:
    with open_text(path) as stream:
        return stream.read()


def _through_trimesh(load: Callable, data: bytes) -> Cloud:
    """Join the meshes that one of trimesh's loaders finds."""
    try:
        with warnings.catch_warnings():
            # Before 2.3, numpy only warns of text that is not a number, and drops the rest.
            warnings.filterwarnings("error", "string or file could not be read", DeprecationWarning)
            loaded = load(BytesIO(data))
        parts = list(loaded["geometry"].values()) if "geometry" in loaded else [loaded]
        vertices, triangles = [np.empty((0, 3))], [np.empty((0, 3), np.int64)]
        for part in parts:
            triangles.append(np.asarray(part["faces"], np.int64).reshape(-1, 3) + sum(map(len, vertices)))
            vertices.append(part["vertices"])
    except (ValueError, IndexError, OverflowError, DeprecationWarning) as error:
        raise damaged(excerpt(str(error))) from error
    return Cloud(np.concatenate(vertices), triangles=np.concatenate(triangles))
