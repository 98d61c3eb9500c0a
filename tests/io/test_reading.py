import csv
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sumi_refiner import io
from sumi_refiner.io.folders import all_files
from tests.io import samples
from tests.io.samples import COLOURS, FILES, POINTS, TRIANGLES, saved


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_pyramid(tmp_path, name):
    cloud = io.read_cloud(saved(tmp_path, name.upper(), FILES[name]))
    suffix = name[-3:]
    assert cloud.points.dtype == np.float64
    assert_array_equal(cloud.points, POINTS[TRIANGLES.ravel()] if suffix == "stl" else POINTS)
    assert_array_equal(cloud.colours, None if suffix in ("off", "stl", "npy", "bin") else COLOURS)
    if suffix in ("ply", "obj", "off", "stl"):
        assert cloud.triangles.dtype == np.int64
        assert_array_equal(cloud.points[cloud.triangles], POINTS[TRIANGLES])
    else:
        assert cloud.triangles is None


def test_files_found_in_public_repositories(shared_data):
    rows = list(csv.DictReader((shared_data / "scans/expected.csv").read_text().splitlines()))
    assert len(rows) == 22
    for row in rows:
        path = shared_data / "scans" / row["file"]
        points = io.read_points(path)
        assert (len(points), len(io.read_cloud(path).points)) == (int(row["n_finite"]), int(row["n_stored"]))
        box = [[float(row[f"{end}_{axis}"]) for axis in "xyz"] for end in ("min", "max")]
        assert_allclose(
            [points.min(0), points.max(0)], box, rtol=0, atol=float(row["atol"]), err_msg=path.name
        )


@pytest.mark.parametrize("faces", [TRIANGLES.tolist(), [[0, 1, 2, 3], [0, 1, 4], [1, 2, 4]]])
def test_binary_ply_faces_of_one_size_or_with_the_longest_first(tmp_path, faces):
    expected = io.read_mesh(saved(tmp_path, "text.ply", samples.ply(faces=faces)))[1]
    assert len(expected) == sum(len(face) - 2 for face in faces)
    assert_array_equal(
        io.read_mesh(saved(tmp_path, "a.ply", samples.ply("binary_big_endian", faces)))[1], expected
    )


def test_text_keeps_digits_past_the_declared_float(tmp_path):
    path = saved(
        tmp_path, "old.pcd", "COLUMNS X Y Z\r\nWIDTH 1\r\nDATA ascii\r\n665187.522077 5648349.895035 1\r\n"
    )
    assert io.read_points(path).tolist() == [[665187.522077, 5648349.895035, 1]]


def test_obj_indices_count_back_from_the_latest_vertex(tmp_path):
    text = "v 0 0 0\nv 1 0 0\nv 0 1 0\nusemtl a\nf -3 -2 -1\nv 0 0 1\nv 9 9 9\nusemtl b\nf 1 2 \\\n-2\n"
    vertices, triangles = io.read_mesh(saved(tmp_path, "a.obj", text))
    assert (len(vertices), triangles.tolist()) == (5, [[0, 1, 2], [0, 1, 3]])


def test_a_non_finite_vertex_goes_with_its_faces(tmp_path):
    text = "v nan 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 2 3\nf 2 3 4\n"
    vertices, triangles = io.read_mesh(saved(tmp_path, "a.obj", text))
    assert_array_equal(vertices[triangles], [np.eye(3)])


def test_array_layouts(tmp_path):
    points = np.random.default_rng(0).normal(size=(40, 3))
    named = np.rec.fromarrays([points[:, 2], points[:, 0], points[:, 1]], names="Z,X,Y")
    normals = np.abs(points) / np.linalg.norm(points, axis=1, keepdims=True)
    for array in [
        points.T,
        points[None],
        np.asfortranarray(points),
        points.astype(">f8"),
        named,
        np.c_[points, normals],
    ]:
        cloud = io.read_cloud(saved(tmp_path, "a.npy", samples.npy(array)))
        assert_array_equal(cloud.points, points)
        assert cloud.colours is None
    for arrays in [{"anything": points}, dict(zip("xyz", points.T, strict=True))]:
        assert_array_equal(io.read_points(saved(tmp_path, "a.npz", samples.npz(**arrays))), points)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.ply", b"", "empty"),
        ("a.e57", b"data", "extension"),
        ("a.ply", b"1 2 3\n", "not a PLY"),
        ("a.pcd", b"1 2 3\n", "not a PCD"),
        ("a.las", b"1 2 3\n", "not a LAS"),
        ("a.npy", b"1 2 3\n", "NPY header"),
        ("a.stl", b"1 2 3\n", "not an STL"),
        ("a.off", b"1 2 3\n", "not an OFF"),
        ("a.xyz", FILES["text.ply"], "rename it to end in .ply"),
        ("a.txt", FILES["text.pcd"], "rename it to end in .pcd"),
        ("a.xyz", FILES["pyramid.obj"], "rename it to end in .obj"),
        ("a.ply", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.ply", samples.ply(faces=[[0, 1, 5]]), "vertex that is not there"),
        ("a.ply", FILES["text.ply"].replace(b"float x", b"float u"), "fields named x, y and z"),
        ("a.xyz", b"nan nan nan\n", "no finite point"),
        ("a.npy", samples.npy(np.array([{}])), "pickled"),
        ("a.npy", samples.npy(np.zeros((2, 9, 3))), r"\(2, 9, 3\)"),
        ("a.npy", samples.npy(POINTS * 1j), "not real numbers"),
        ("a.npz", samples.npz(left=POINTS, right=POINTS), "left, right"),
        ("a.bin", np.tile(POINTS, (4, 1)).astype("<f4").tobytes(), "another layout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_themselves_and_the_cause(tmp_path, name, data, cause):
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        io.read_points(saved(tmp_path, name, data))


@pytest.mark.parametrize("name", [name for name in FILES if name not in ("pyramid.obj", "table.csv")])
def test_truncation_is_noticed_wherever_the_format_shows_it(tmp_path, name):
    with pytest.raises(ValueError, match=r"truncated|damaged|line \d"):
        io.read_points(saved(tmp_path, name, FILES[name][:-35]))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *[("a.ply", samples.ply(encoding, count=40_000_000)) for encoding in ("ascii", "binary_big_endian")],
        *[
            ("a.pcd", samples.pcd(encoding, 40_000_000))
            for encoding in ("ascii", "binary", "binary_compressed")
        ],
        ("a.stl", samples.binary_stl(10_000_000)),
        ("a.npy", samples.npy().replace(b"(5, 3), }       ", b"(40000000, 3), }")),
        ("a.pts", b"40000000\n1 2 3\n"),
        ("a.las", b"LASF".ljust(100, b"\0") + struct.pack("<I", 100_000) + bytes(200)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_claims_too_much_allocates_nothing(tmp_path, name, data):
    import laspy  # noqa: F401  (what these imports allocate is not the reader's)
    import trimesh  # noqa: F401

    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="truncated"):
            io.read_points(saved(tmp_path, name, data))
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", FILES)
def test_the_limits_hold_for_every_format(tmp_path, monkeypatch, name):
    path = saved(tmp_path, name, FILES[name])
    monkeypatch.setattr("sumi_refiner.io.cloud.MAX_POINTS", 4)
    monkeypatch.setattr("sumi_refiner.io.text.MAX_POINTS", 4)
    with pytest.raises(ValueError, match="past the limit of 4;"):
        io.read_points(path)
    monkeypatch.setattr(io, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="GiB"):
        io.read_points(path)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *[("a.ply", samples.ply(encoding, faces=[], count=4)) for encoding in ("ascii", "binary_big_endian")],
        ("a.ply", FILES["text.ply"].replace(b"face 5", b"face 4")),
        *[("a.pcd", samples.pcd(encoding, 4)) for encoding in ("ascii", "binary")],
        ("a.stl", samples.binary_stl(5)),
        ("a.off", samples.off().replace(b"5 6", b"5 5")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_counts_too_few_cuts_nothing_short(tmp_path, name, data):
    with pytest.raises(ValueError, match="holds more than"):
        io.read_points(saved(tmp_path, name, data))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.ply", FILES["text.ply"].replace(b"200 100 50", b"-1.#IND 100 50")),
        ("a.ply", FILES["text.ply"].replace(b" 9\n", b" -nan(ind)\n")),
        ("a.ply", FILES["text.ply"].replace(b"uchar blue", b"byte blue")),
        ("a.ply", FILES["big.ply"].replace(b"end_header", b"element edge 1\nproperty word a\nend_header")),
        ("a.ply", FILES["big.ply"] + b"\r\n"),
        ("a.pcd", FILES["text.pcd"].replace(b"2.0 0 0", b"2.0 1.#QNAN 0")),
        ("a.pcd", FILES["binary.pcd"].replace(b"F U F F F", b"F F F F X")),
        ("a.pcd", FILES["binary.pcd"].replace(b"WIDTH", b"VIEWPOINT none\nWIDTH") + bytes(4000)),
        ("a.pcd", "FIELDS x y z a\nCOUNT 1 1 1 0\nPOINTS 5\nDATA ascii\n" + samples.lines(POINTS)),
        ("a.obj", samples.lines(["v", *point, "nan(ind)", 0, 0] for point in POINTS)),
        ("a.npz", samples.npz(points=POINTS, colors=np.array([{}]), faces=TRIANGLES + 9)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_quirk_in_an_unused_field_refuses_nothing(tmp_path, name, data):
    assert_array_equal(io.read_points(saved(tmp_path, name, data)), POINTS)


@pytest.mark.parametrize("offset", [(0, 0, 0), (10, 20, 5)], ids=["centred", "positive"])
@pytest.mark.parametrize("width", [3, 4, 5, 6, 8])
def test_a_bin_file_is_read_at_its_own_width_or_refused(tmp_path, width, offset):
    rows = np.random.default_rng(0).random((400, width), np.float32)
    rows[:, :3] += offset if any(offset) else -0.5
    names = ["x", "y", "z", *"abcde"][:width]
    for name, usual in [("a.bin", 4), ("a.pcd.bin", 5)]:
        path = saved(tmp_path, name, rows.tobytes())
        if width == usual:
            assert_array_equal(io.read_points(path), rows[:, :3])
        else:
            with pytest.raises(ValueError, match="--columns x,y,z"):
                io.read_points(path)
        assert_array_equal(io.read_points(path, columns=names), rows[:, :3])


def test_a_bin_file_that_shows_no_width_is_refused(tmp_path):
    with pytest.raises(ValueError, match="--columns"):
        io.read_points(
            saved(tmp_path, "a.bin", np.random.default_rng(0).random((400, 3), np.float32).tobytes())
        )


def test_neither_reading_nor_the_command_line_imports_torch():
    check = "import sys, sumi_refiner.io, sumi_refiner.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_folders_that_link_to_each_other_are_listed_once_round(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "scan.ply").touch()
        (tmp_path / name / "link").symlink_to(tmp_path / other)
    assert all_files(tmp_path) == ["a/link/scan.ply", "a/scan.ply", "b/link/scan.ply", "b/scan.ply"]
    assert all_files(tmp_path, skipping=tmp_path / "b") == ["a/scan.ply"]
