"""Shapes parsed once and kept on disk, so that a step parses no mesh and memory holds none."""

import mmap
import os
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import IO, Any

import numpy as np

from sumi_refiner.data.splits import naming
from sumi_refiner.geometry.shape import Shape

_ROW_BYTES = 12  # Three float32 coordinates, or three int32 indices.
_PACKED_ARRAYS = ("vertices", "faces", "vertex_offsets", "face_offsets")


class ShapeStore(Sequence[Shape]):
    """A sequence of shapes in a temporary file, which loader workers share however they are started.

    The file has no name, so the system frees it even when the process is killed.
    """

    def __init__(self, shapes: Iterable[Shape]) -> None:
        file, extents = self._own(), []
        for vertices, triangles in shapes:
            extents.append((file.tell(), len(vertices), 0 if triangles is None else len(triangles)))
            _append(file, vertices.tobytes() + (b"" if triangles is None else triangles.tobytes()))
        self._extents = np.array(extents, dtype=np.int64)

    def _own(self, file: IO[bytes] | None = None) -> IO[bytes]:
        self._file = file or tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        return self._file

    @cached_property
    def _bytes(self) -> mmap.mmap:
        """Forked workers share the file's position, so it is mapped and not read."""
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def __len__(self) -> int:
        return len(self._extents)

    def __getitem__(self, index: Any) -> Any:
        start, vertex_count, triangle_count = self._extents[index].tolist()
        size = (vertex_count + triangle_count) * _ROW_BYTES
        rows = np.frombuffer(self._bytes, np.uint8, size, start).reshape(-1, _ROW_BYTES).copy()
        triangles = rows[vertex_count:].view(np.int32) if triangle_count else None
        return Shape(rows[:vertex_count].view(np.float32), triangles)

    def __getstate__(self) -> tuple[np.ndarray, Any]:
        """A worker that is being started can inherit the open file. Any other copy needs its contents."""
        inherits = os.name == "posix" and get_spawning_popen() is not None
        return self._extents, reduction.DupFd(self._file.fileno()) if inherits else self._bytes[:]

    def __setstate__(self, state: tuple[np.ndarray, Any]) -> None:
        self._extents, contents = state
        if isinstance(contents, bytes):
            _append(self._own(), contents)
        else:
            self._own(os.fdopen(contents.detach(), "rb"))


def _append(file: IO[bytes], contents: bytes) -> None:
    with naming(f"the temporary folder {tempfile.gettempdir()} (TMPDIR) for the parsed shapes"):
        file.write(contents)
        file.flush()


class PackedMeshes:
    """Many meshes in one .npz: `vertices` and `faces` end to end, cut by `vertex_offsets` and `face_offsets`.

    The string arrays `name`, `category` and `family` are optional. A family is never divided between splits.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with naming(path):
            try:
                with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as file:
                    arrays = dict(file)
            except (zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(f"it is not a whole .npz file ({error})") from error
            if not all(name in arrays for name in _PACKED_ARRAYS):
                raise ValueError(
                    f"found the arrays {', '.join(arrays)}; expected {', '.join(_PACKED_ARRAYS)}"
                )
            self._vertices, self._faces, self._vertex_offsets, self._face_offsets = (
                arrays[name] for name in _PACKED_ARRAYS
            )
            count = len(self._vertex_offsets) - 1
            self.names = [str(name) for name in arrays.get("name", range(count))]
            self.categories = [str(name) for name in arrays.get("category", ["shapes"] * count)]
            self.families = [str(name) for name in arrays.get("family", self.names)]
            if (
                {len(self._face_offsets) - 1, len(self.names), len(self.categories), len(self.families)}
                != {count}
                or self._vertices.shape != (self._vertex_offsets[-1], 3)
                or self._faces.shape != (self._face_offsets[-1], 3)
            ):
                raise ValueError("the sizes of its arrays do not agree with its offsets")

    def meshes(self, rows: Iterable[int]) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yield the vertices (V, 3) and triangles (F, 3), or None for a cloud, of each of `rows`."""
        for row in rows:
            vertices = self._vertices[self._vertex_offsets[row] : self._vertex_offsets[row + 1]]
            faces = self._faces[self._face_offsets[row] : self._face_offsets[row + 1]]
            if len(faces) and not 0 <= faces.min() <= faces.max() < len(vertices):
                raise ValueError(f"mesh {self.names[row]} of {self.path} refers to vertices that it lacks")
            yield vertices, faces if len(faces) else None
