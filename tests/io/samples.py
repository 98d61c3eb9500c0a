"""Small files of every format, built byte by byte so that no test depends on our writers."""

import struct
from io import BytesIO

import lzf
import numpy as np

# A pyramid: a square base and four triangles. Every value is exact in float32.
POINTS = np.array([[0, 0, 0.5], [2, 0, 0.5], [2, 0, -1.25], [0, 0, -1.25], [1, 3.5, -0.375]])
COLOURS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [1, 2, 3], [200, 100, 50]], np.uint8)
FACES = [[0, 1, 4], [0, 1, 2, 3], [1, 2, 4], [2, 3, 4], [3, 0, 4]]
TRIANGLES = np.array([[0, 1, 4], [0, 1, 2], [0, 2, 3], [1, 2, 4], [2, 3, 4], [3, 0, 4]])
ROWS = [[*point, *colour] for point, colour in zip(POINTS.tolist(), COLOURS.tolist(), strict=True)]


def lines(rows, separator=" "):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def ply(encoding="ascii", faces=FACES, count=5):
    header = f"ply\nformat {encoding} 1.0\ncomment caf\xe9\nelement camera 1\nproperty short zoom\n"
    header += f"element vertex {count}\nproperty float x\nproperty double y\nproperty float32 z\n"
    header += "property uchar red\nproperty uchar green\nproperty uchar blue\n"
    header += f"element face {len(faces)}\nproperty list uchar int vertex_indices\nproperty uchar flag\n"
    header += "end_header\n"
    sized = [[len(face), *face, 9] for face in faces]
    if encoding == "ascii":
        return (header + "7\n" + lines(ROWS) + lines(sized)).encode("latin-1")
    order = "<" if "little" in encoding else ">"
    body = struct.pack(order + "h", 7) + b"".join(struct.pack(order + "fdf3B", *row) for row in ROWS)
    return header.encode("latin-1") + body + b"".join(struct.pack(f"{order}B{f[0]}iB", *f) for f in sized)


def pcd(encoding="ascii", count=5):
    header = "# .PCD v0.7\nVERSION .7\nFIELDS x _ y z rgb\nSIZE 4 1 8 4 4\nTYPE F U F F F\nCOUNT 1 2 1 1 1\n"
    header += f"WIDTH {count}\nHEIGHT 1\nPOINTS {count}\nDATA {encoding}\n"
    packed = (COLOURS.astype("<u4") @ np.array([65536, 256, 1], "<u4")).view("<f4")
    x, y, z = POINTS.T
    if encoding == "ascii":
        return (header + lines(zip(x, [0] * 5, [0] * 5, y, z, packed.tolist(), strict=True))).encode()
    columns = [x.astype("<f4"), np.zeros(5, "<u2"), y.astype("<f8"), z.astype("<f4"), packed]
    if encoding == "binary":
        return header.encode() + np.rec.fromarrays(columns).tobytes()
    body = b"".join(column.tobytes() for column in columns)
    squeezed = lzf.compress(body, 2 * len(body))
    return header.encode() + struct.pack("<II", len(squeezed), len(body)) + squeezed


def obj():
    vertices = lines(["v", *point, *colour / 255] for point, colour in zip(POINTS, COLOURS, strict=True))
    faces = lines(["f", *(f"{corner + 1}/1/1" for corner in face)] for face in FACES)
    return f"# a pyramid\nmtllib missing.mtl\n{vertices}vt 0 0\nvn 0 1 0\nusemtl stone\n{faces}".encode()


def off():
    return f"OFF5 6 0 # as in ModelNet\n{lines(POINTS)}{lines([3, *face] for face in TRIANGLES)}".encode()


def binary_stl(count=6):
    body = b"".join(struct.pack("<12fH", 0, 0, 0, *corners.ravel(), 0) for corners in POINTS[TRIANGLES])
    return b"solid \xff".ljust(80) + struct.pack("<I", count) + body


def ascii_stl():
    loops = [lines(["vertex", *corner] for corner in corners) for corners in POINTS[TRIANGLES]]
    facets = "".join(f"facet normal 0 0 0\nouter loop\n{loop}endloop\nendfacet\n" for loop in loops)
    return f"solid pyramid\n{facets}endsolid pyramid\n".encode()


def npy(array=POINTS):
    stream = BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def npz(**arrays):
    stream = BytesIO()
    np.savez_compressed(stream, **arrays)
    return stream.getvalue()


FILES = {
    "text.ply": ply(),
    "little.ply": ply("binary_little_endian"),
    "big.ply": ply("binary_big_endian"),
    "text.pcd": pcd(),
    "binary.pcd": pcd("binary"),
    "compressed.pcd": pcd("binary_compressed"),
    "pyramid.obj": obj(),
    "pyramid.off": off(),
    "binary.stl": binary_stl(),
    "text.stl": ascii_stl(),
    "plain.npy": npy(),
    "named.npz": npz(normals=-POINTS, points=POINTS, colors=COLOURS),
    "kitti.bin": np.c_[POINTS, np.ones(5)].astype("<f4").tobytes(),
    "table.csv": ("x;y;z;red;green;blue\n" + lines(ROWS, ";").replace(".", ",")).encode(),
    "table.pts": ("5\n" + lines([*row[:3], -7, *row[3:]] for row in ROWS)).encode(),
}


def saved(folder, name, data):
    (folder / name).unlink(missing_ok=True)  # overwriting makes some file systems wait for the disk
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / name
