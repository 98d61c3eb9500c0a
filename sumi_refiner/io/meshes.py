"""OBJ, OFF and STL files. Vertices are kept as stored: never merged, dropped or reordered."""

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np

from sumi_refiner.io.cloud import Cloud, as_colours, check_limit, check_whole, damaged, excerpt, fan_triangles

_STL_HEADER, _STL_TRIANGLE = 84, 50  # bytes


def read_obj(path: Path) -> Cloud:
    """Read here because trimesh repeats the vertices for each material and misplaces relative indices."""
    coordinates: list[float] = []
    colours: list[float] = []
    corners: list[int] = []
    sizes: list[int] = []
    text = path.read_text(encoding="utf-8-sig", errors="replace").replace("\\\n", " ")
    for line in text.split("\n"):
        try:
            match line.partition("#")[0].split():
                case ["v", *words]:
                    x, y, z, *rest = map(float, words)
                    coordinates += (x, y, z)
                    colours += rest[:3] if len(rest) >= 3 else ()
                case ["f", *words]:
                    # Numbers start at 1, and a negative one counts back from the latest vertex.
                    numbers = (int(word.partition("/")[0][:18]) for word in words)
                    corners += (n - 1 if n >= 0 else len(coordinates) // 3 + n for n in numbers)
                    sizes.append(len(words))
        except ValueError as error:
            raise damaged(f"it has the line {excerpt(line)}") from error
    cloud = Cloud(np.reshape(coordinates, (-1, 3)))
    if colours and len(colours) == len(coordinates):
        cloud = replace(cloud, colours=as_colours(np.reshape(colours, (-1, 3))))
    return replace(cloud, triangles=fan_triangles(np.array(sizes), np.array(corners)))


def read_off(path: Path) -> Cloud:
    from trimesh.exchange.off import load_off

    text = re.sub("#.*", "", path.read_text(encoding="utf-8-sig", errors="replace"))
    header = re.match(r"\s*[A-Z]*OFF\s*(\d{1,18})\s+(\d{1,18})", text)
    if header is None:
        raise ValueError("it is not an OFF file, which starts with 'OFF' and two counts; check its extension")
    rows = sum(1 for line in text[header.end() :].split("\n")[1:] if line.strip())
    check_whole(int(header[1]) + int(header[2]), rows, "vertices and faces")
    check_limit(int(header[1]))
    return _through_trimesh(load_off, text.encode())


def read_stl(path: Path) -> Cloud:
    from trimesh.exchange.stl import load_stl_ascii, load_stl_binary

    data = path.read_bytes()
    # A binary file may start with "solid" too, but its count of triangles always has a zero byte.
    if b"\0" not in data[:_STL_HEADER]:
        text = data.decode("utf-8-sig", errors="replace").lower()
        if "endsolid" not in text[-1024:]:
            raise ValueError("it is truncated or not an STL file: no 'endsolid' ends it; export it again")
        # Without the normals: trimesh logs a traceback for a broken one, such as Windows' 1.#IND.
        return _through_trimesh(load_stl_ascii, re.sub("normal.*", "", text).encode())
    count = int.from_bytes(data[_STL_HEADER - 4 : _STL_HEADER], "little")
    check_whole(count, (len(data) - _STL_HEADER) // _STL_TRIANGLE, "triangles")
    check_limit(3 * count)
    # trimesh refuses trailing bytes, and guesses the encoding of the 80 that exporters fill with anything.
    return _through_trimesh(load_stl_binary, bytes(80) + data[80 : _STL_HEADER + count * _STL_TRIANGLE])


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
