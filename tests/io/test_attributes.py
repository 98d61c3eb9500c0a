"""Measured points keep all that they came with, and what a format cannot hold is named."""

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sumi_refiner import io
from tests.io import samples
from tests.io.samples import FILES, TRIANGLES, saved

rng = np.random.default_rng(0)
POINTS = rng.normal(size=(40, 3)).astype(np.float32).astype(np.float64)
NORMALS = (POINTS / np.linalg.norm(POINTS, axis=1, keepdims=True)).astype(np.float32)
FIELDS = {
    **dict(zip(("nx", "ny", "nz"), NORMALS.T, strict=True)),
    "intensity": rng.integers(60_000, size=40, dtype=np.uint16),
    "classification": rng.integers(1, 9, size=40, dtype=np.uint8),
    "gps_time": 3e8 + rng.random(40),
    "Roughness": rng.random(40, np.float32),
}
CLOUD = io.Cloud(POINTS, rng.integers(256, size=(40, 3), dtype=np.uint8), fields=FIELDS)
NEW = POINTS[:7] * 1.1


def completed(source, output):
    """The notes on writing `source` with generated points."""
    return io.write_cloud(output, io.read_cloud(source).with_generated(NEW))


@pytest.mark.parametrize("second", [".ply", ".pcd", ".las", ".csv", ".txt", ".npz"])
@pytest.mark.parametrize("first", [".ply", ".pcd", ".laz", ".tsv", ".npz"])
def test_fields_pass_between_formats(tmp_path, first, second):
    io.write_cloud(tmp_path / f"a{first}", CLOUD)
    notes = completed(tmp_path / f"a{first}", tmp_path / f"b{second}")
    result = io.read_cloud(tmp_path / f"b{second}")
    assert not [note for note in notes if "not kept" in note]
    assert_array_equal(result.byte_colours()[:40], CLOUD.colours)
    assert_array_equal(result.generated, np.arange(47) >= 40)
    for name, values in FIELDS.items():
        assert_array_equal(result.fields[name], np.r_[values, np.zeros(7)], err_msg=name)


def test_a_mesh_keeps_its_faces_where_it_can(tmp_path):
    source = saved(tmp_path, "a.ply", FILES["big.ply"])
    for name in ("b.ply", "b.npz"):
        assert completed(source, tmp_path / name) == ["not kept: the camera element, the faces' flag"]
        assert_array_equal(io.read_mesh(tmp_path / name)[1], TRIANGLES)
    assert completed(source, tmp_path / "b.pcd")[0].startswith("not kept: faces, ")


def test_obj_and_off_vertices_keep_their_normals(tmp_path):
    rows = np.c_[POINTS, NORMALS].tolist()
    obj = samples.lines(["v", *row[:3], "\nvn", *row[3:]] for row in rows) + "f 1//1 2//2 3//3\n"
    for name, text in [("a.obj", obj), ("a.off", f"NOFF\n40 1 0\n{samples.lines(rows)}3 0 1 2\n")]:
        assert completed(saved(tmp_path, name, text), tmp_path / "b.ply") == []
        assert_array_equal(io.read_cloud(tmp_path / "b.ply").fields["ny"][:40], NORMALS[:, 1])


@pytest.mark.parametrize(
    ("name", "text", "lost"),
    [
        ("a.obj", "v 1 2 3 0.1 0.2 0.3\nv 4 5 6\n", "the colours that only some vertices have"),
        ("a.off", "STCOFF\n1 0 0\n1 2 3 10 20 30 0.5 0.5\n", "texture coordinates"),
        ("a.off", "OFF\n1 0 0\n1 2 3 10 20 30\n", "the vertices' further values"),
    ],
)
def test_values_of_a_mesh_that_are_not_read_are_named(tmp_path, name, text, lost):
    assert completed(saved(tmp_path, name, text), tmp_path / "b.npz") == [f"not kept: {lost}"]


@pytest.mark.parametrize(("name", "suffix"), [("rgb", ".pcd"), ("points", ".npz"), ("colours", ".npz")])
def test_a_field_survives_under_a_name_that_the_format_needs(tmp_path, name, suffix):
    io.write_cloud(tmp_path / f"a{suffix}", io.Cloud(POINTS, CLOUD.colours, fields={name: np.arange(40)}))
    fields = io.read_cloud(tmp_path / f"a{suffix}").fields
    assert [fields[key].tolist() for key in fields if key.startswith(name)] == [list(range(40))]


def test_normals_that_pcd_rounds_are_named(tmp_path):
    cloud = io.Cloud(POINTS, fields=dict(zip(("nx", "ny", "nz"), POINTS.T / 3, strict=True)))
    assert io.write_cloud(tmp_path / "a.pcd", cloud) == ["not kept: the last digits of normals"]


def test_off_vertices_keep_their_alpha(tmp_path):
    cloud = io.read_cloud(saved(tmp_path, "a.off", "COFF\n1 0 0\n1 2 3 10 20 30 128\n"))
    assert (cloud.colours.tolist(), cloud.fields["alpha"].tolist()) == ([[10, 20, 30]], [128])


def test_pcd_keeps_its_viewpoint_its_alpha_and_its_wide_and_long_fields(tmp_path):
    header = "FIELDS x y z rgba fpfh t\nSIZE 4 4 4 4 4 8\nTYPE F F F U F U\nCOUNT 1 1 1 1 2 1\n"
    header += "VIEWPOINT 1 2.5 3 0 1 0 0\nPOINTS 1\nDATA ascii\n"
    source = saved(tmp_path, "a.pcd", header + f"1 2 3 {0x80010203} 0.5 0.25 1700000000000000001\n")
    assert completed(source, tmp_path / "b.pcd") == []
    assert b"\nVIEWPOINT 1 2.5 3 0 1 0 0\n" in (tmp_path / "b.pcd").read_bytes()
    result = io.read_cloud(tmp_path / "b.pcd")
    assert result.colours[0].tolist() == [1, 2, 3] and result.fields["alpha"][:2].tolist() == [128, 255]
    assert (result.fields["fpfh"][0].tolist(), result.fields["t"].item(0)) == (
        [0.5, 0.25],
        1700000000000000001,
    )
    assert completed(source, tmp_path / "b.ply") == ["not kept: the viewpoint, the last digits of t"]


@pytest.mark.parametrize("suffix", [".xyz", ".npy"])
def test_unnamed_columns_stay_in_place(tmp_path, suffix):
    rows = np.c_[POINTS, NORMALS, rng.random((40, 3))].astype(np.float32)
    save, load = (np.save, np.load) if suffix == ".npy" else (np.savetxt, np.loadtxt)
    save(tmp_path / f"a{suffix}", rows)
    assert completed(tmp_path / f"a{suffix}", tmp_path / f"b{suffix}") == [
        "not kept: the mark on generated points"
    ]
    result = load(tmp_path / f"b{suffix}")
    assert_array_equal(result[:40], rows)
    assert_allclose(result[40, 3:] * 255, [0, 0, 0, *io.cloud.GENERATED_COLOUR], rtol=1e-6)


def test_an_archive_keeps_its_names_and_its_other_arrays(tmp_path):
    arrays = {"xyz": POINTS.astype(np.float32), "normals": NORMALS, "pose": np.eye(4), "label": np.arange(40)}
    source = saved(tmp_path, "a.npz", samples.npz(**arrays))
    assert completed(source, tmp_path / "b.npz") == []
    result = np.load(tmp_path / "b.npz")
    for name, array in arrays.items():
        assert_array_equal(result[name][: len(array)], array, strict=True)
    assert completed(source, tmp_path / "b.ply") == ["not kept: the archive's other arrays"]


def test_text_that_a_format_cannot_hold_is_named(tmp_path):
    source = saved(tmp_path, "a.csv", "x,y,z,site name,Rauheit \xb5m\n1,2,3,north,0.5\n")
    for name in ("b.ply", "b.pcd", "b.las"):
        assert completed(source, tmp_path / name) == ["not kept: site name"]
        assert io.read_cloud(tmp_path / name).fields["Rauheit_m"][0] == 0.5


@pytest.mark.parametrize(("version", "point_format"), [("1.2", 3), ("1.4", 6), ("1.4", 8)])
def test_las_keeps_every_dimension_and_record(tmp_path, version, point_format):
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.vlrs.append(laspy.VLR("liblas", 2112, "", b'PROJCS["a grid"]\0'))
    header.add_extra_dim(
        laspy.ExtraBytesParams("Range", "u2", offsets=np.array([5.0]), scales=np.array([0.1]))
    )
    header.add_extra_dim(laspy.ExtraBytesParams("pair", "2i2"))
    source = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(40, header=header))
    bytes_ = source.points.array.view(np.uint8)
    bytes_[:] = rng.integers(256, size=len(bytes_))
    source.x, source.y, source.z = POINTS.T
    source.gps_time, source.return_number, source.number_of_returns = np.arange(40), [2] * 40, [3] * 40
    source.write(tmp_path / "a.las")

    assert completed(tmp_path / "a.las", tmp_path / "b.laz") == []
    result = laspy.read(tmp_path / "b.laz")
    assert_array_equal(result.points.array[:40], source.points.array)
    for name, value in {"return_number": 1, "number_of_returns": 1, "synthetic": 1, "withheld": 0}.items():
        assert_array_equal(np.array(result[name])[40:], value)
    owners = {record.user_id for record in result.header.vlrs if record.record_id == 2112}
    assert owners == ({"liblas", "LASF_Projection"} if point_format >= 6 else {"liblas"})
    assert result.header.global_encoding.wkt == (point_format >= 6)
    assert "the coordinate system" in completed(tmp_path / "a.las", tmp_path / "b.ply")[0]


def test_an_old_las_file_with_accents_in_its_header_is_written_again(tmp_path):
    io.write_points(tmp_path / "a.las", POINTS)
    data = (tmp_path / "a.las").read_bytes()
    assert (
        completed(saved(tmp_path, "a.las", data[:25] + b"\0S\xe4ule" + data[31:]), tmp_path / "b.las") == []
    )
    assert (tmp_path / "b.las").read_bytes()[25:31] == b"\2S\xe4ule"


def test_a_new_las_file_counts_returns_from_one_and_a_short_count_is_refused(tmp_path):
    io.write_points(tmp_path / "a.las", POINTS)
    assert laspy.read(tmp_path / "a.las").header.number_of_points_by_return[0] == 40
    data = (tmp_path / "a.las").read_bytes()
    with pytest.raises(ValueError, match="more than the 30"):
        io.read_points(saved(tmp_path, "b.las", data[:107] + bytes([30]) + data[108:]))


def test_files_from_public_repositories_lose_nothing_in_their_own_format(shared_data, tmp_path):
    for path in (shared_data / "scans").iterdir():
        if path.suffix in io.WRITE_SUFFIXES and path.name != "expected.csv":
            cloud = io.read_cloud(path).finite()
            io.write_cloud(tmp_path / path.name, cloud)
            copy = io.read_cloud(tmp_path / path.name)
            assert_allclose(copy.points, cloud.points, rtol=1e-7 if cloud.decimal else 0, err_msg=path.name)
            assert_array_equal(copy.colours, cloud.colours)
            assert_array_equal(copy.triangles, cloud.triangles)
            for name in cloud.fields.keys() - {"return_number", "number_of_returns", *io.cloud.CHANNELS}:
                assert_array_equal(copy.fields[name], cloud.fields[name], err_msg=f"{path.name} {name}")
