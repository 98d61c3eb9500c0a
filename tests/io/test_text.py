import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sumi_refiner import io
from tests.io.samples import saved

POINTS = [[1.5, -2.25, 3], [4, 5.125, -6.5], [665187.522077, 5648349.895035, 0.001]]


def table(row):
    return "".join(row.format(x=x, y=y, z=z, i=i + 1) + "\n" for i, (x, y, z) in enumerate(POINTS))


PLAIN, COMMAS = table("{x} {y} {z}"), table("{x},{y},{z}")
TABLES = {
    "plain": PLAIN,
    "aligned, with a comment": table("  {x:<16}\t {y:<16} {z}  # seen"),
    "byte order mark and CRLF": "\ufeff" + COMMAS.replace("\n", "\r\n"),
    "CR alone": COMMAS.replace("\n", "\r"),
    "a title with a number": "Scan number 3\nSite;North\n\n" + PLAIN,
    "a title of three words": "My first scan\n\n" + PLAIN,
    "a title padded by a spreadsheet": '"Scan 3","",""\n"","",""\n' + COMMAS,
    "a header in a comment": "# time px py pz\n" + table("0.5 {x} {y} {z}"),
    "a stray quote in a label": "x,y,z,note\n" + table('{x},{y},{z},"6 inches'),
    "a row made a comment": "id,x,y,z\n" + table("{i},{x},{y},{z}").replace("\n2,", "\n#9,1,2,3\n2,"),
    "empty rows": ",,\nx,y,z\n,,\n" + COMMAS.replace("\n", "\n,,\n\n"),
    "Excel's separator line": "sep=;\nX;Y;Z\n" + table("{x};{y};{z};"),
    "semicolons and decimal commas": table("{x};{y};{z}").replace(".", ","),
    "blanks and decimal commas": PLAIN.replace(".", ","),
    "quoted decimal commas": table('"{x}","{y}","{z}"').replace(".", ","),
    "reordered, with units": "Z (m)\tnormal_x\tX (m)\tY (m)\n" + table("{z}\t0\t{x}\t{y}"),
    "survey names": "Point,Northing,Easting,Elevation,Code\n" + table("{i},{y},{x},{z},kerb top"),
    "prefixed names": "t,pos.x,pos.y,pos.z\n" + table("0.5,{x},{y},{z}"),
    "ParaView": '"Scalars","Points:0","Points:1","Points:2"\n' + table("0.5,{x},{y},{z}"),
    "numpy's header": "# z y x\n" + table("{z} {y} {x}"),
    "labels first": table("P{i} {x} {y} {z}"),
    "labels with numbers": table('{x},{y},{z},"a 1 2 3, b"'),
    "two scans with counts": "2\n" + PLAIN.replace("\n665", "\n1\n665"),
    "Latin-1 title": "H\xf6he\n".encode("latin-1") + PLAIN.encode(),
    "UTF-16": ("X\tY\tZ\n" + table("{x}\t{y}\t{z}")).encode("utf-16"),
    "big-endian UTF-16": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "Windows-1252": ("Punkt;X [m];Y [m];H\xf6he [m]\n" + table("S\xe4ule{i};{x};{y};{z}")).encode("cp1252"),
    "deviations named x, y and z": "Name,East,North,Elevation,SD X,SD Y,SD Z\n"
    + table("{i},{x},{y},{z},1,2,3"),
    "one-letter survey names": "Point,N,E,H\n" + table("{i},{y},{x},{z}"),
    "camel case": "Intensity,PointX,PointY,PointZ\n" + table("7,{x},{y},{z}"),
    "a setting as wide as the rows": "Points = 3\n" + PLAIN,
    "capitals": "INTENSITY,POINTX,POINTY,POINTZ\n" + table("7,{x},{y},{z}"),
    "a height beside z": "x,y,height,z\n" + table("{x},{y},1.5,{z}"),
    "a name with a blank": "Point ID X Y Z\n" + table("{i} {x} {y} {z}"),
    "fewer names than columns": "x y z\n" + table("{x} {y} {z} 0.5"),
    "R's row names": '"x","y","z"\n' + table('"{i}",{x},{y},{z}'),
    "a row of units": "x,y,z\nm,m,m\n" + COMMAS,
    "numbers above the header": "Origin,100,200\nx,y,z\n" + COMMAS,
    "a sentence about the axes": "# all of x y z are in metres\n" + PLAIN,
    "a label like a total": "name,x,y,z\n" + table("Total station,{x},{y},{z}").replace(" station", "", 1),
    "labels like comments": "name,x,y,z\n" + table("P{i},{x},{y},{z}").replace("P2", "#2"),
    "an id with a letter": "id,x,y,z\n" + table("{i},{x},{y},{z}").replace("\n3,", "\nCP3,"),
    "remarks with blanks": "x y z code\n" + table("{x} {y} {z} kerb").replace("kerb", "kerb top 2", 1),
    "a failed cell elsewhere": "x,y,z,slope\n" + table("{x},{y},{z},0.5").replace(",0.5", ",#DIV/0!", 1),
    "an empty cell elsewhere": "i,x,y,z\n" + table("77,{x},{y},{z}").replace("77,", ",", 1),
    "COLMAP": "#   POINT3D_ID, X, Y, Z, R, G, B, ERROR, TRACK[] as (IMAGE_ID, POINT2D_IDX)\n"
    + table("{i} {x} {y} {z} 1 2 3 0.5 4 5").replace("4 5\n", "4 5 6 7\n", 1),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_save_them(tmp_path, name):
    assert io.read_points(saved(tmp_path, "a.txt", TABLES[name])).tolist() == POINTS


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("Scan 3 of 12\n\n" + PLAIN, "1"),
        ("Scanned 2024 05 01\n" + PLAIN, "1"),
        ("id,x,y,z\n" + table("{i},{x},{y},{z}") + "End of data\n", "5"),
        ("x,y,z\n" + COMMAS.replace("\n4", "\nx,y,z\n4"), "3"),
        (",x,y,z\n" + table("{i},{x},{y},{z}").replace("\n2,", "\n9,NA,NA,NA\n2,"), "3"),
        (table('{x},{y},{z},"first\nsecond"'), "2, 4, 6"),
    ],
)
def test_lines_that_are_no_points_are_named(tmp_path, text, lines):
    with pytest.warns(UserWarning, match=f"no point, on line {lines}$"):
        assert io.read_points(saved(tmp_path, "a.txt", text)).tolist() == POINTS


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (table("{i} {x} {y} {z}"), "2,3,4"),
        (table("{i} {y} {x} {z}"), [3, 2, 4]),
        (table("{i} {z} {x} {y}"), "id,z,x,y"),
        ("nr;Ost;Nord;Kote\n" + table("{i};{x};{y};{z}"), "ost,nord,kote"),
        ("x,y,X,Y,Z\n" + table("3,4,{x},{y},{z}"), "3,4,5"),
        ("Scan of site\n" + PLAIN, "1,2,3"),
        ("Time of day X Y Z Class\n" + table("0.5 {x} {y} {z} 1"), "2,3,4"),
    ],
)
def test_columns_settle_what_the_file_leaves_open(tmp_path, text, columns):
    path = saved(tmp_path, "a.txt", text)
    with pytest.raises(ValueError, match="--columns"):
        io.read_points(path)
    assert io.read_points(path, columns=columns).tolist() == POINTS


@pytest.mark.parametrize("columns", ["1,2", "0,1,2", "1,1,2", "2,3,4", "a,b,c", "id,x,y,z"])
def test_columns_that_do_not_fit_are_refused(tmp_path, columns):
    with pytest.raises(ValueError, match="--columns"):
        io.read_points(saved(tmp_path, "a.txt", PLAIN), columns=columns)


def test_text_stays_text(tmp_path):
    rows = table('{x},{y},{z},00{i},170000000000000000{i},"S\xe4ule, ""{i}"""')
    source = saved(tmp_path, "a.csv", ("x,y,z,code,time,H\xfctte\n" + rows).encode("cp1252"))
    assert io.write_cloud(tmp_path / "b.csv", io.read_cloud(source)) == []
    assert (tmp_path / "b.csv").read_bytes().replace(b".0,", b",") == source.read_bytes()


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".tsv"])
def test_a_result_reads_back_with_its_names_labels_and_mark(tmp_path, suffix):
    fields = {"Scan Angle": [0.5, 1, 2], "class": [1, 2, 3], "id": [7, 8, 9], "note": ["a b", "#1, c", "d"]}
    cloud = io.Cloud(np.array(POINTS), fields={name: np.array(values) for name, values in fields.items()})
    io.write_cloud(tmp_path / f"a{suffix}", cloud.with_generated(np.ones((1, 3))))
    copy = io.read_cloud(tmp_path / f"a{suffix}")
    assert {name: values[:3].tolist() for name, values in copy.fields.items()} == fields
    assert copy.generated.tolist() == [False, False, False, True]


def test_a_missing_value_leaves_its_column_numbers(tmp_path):
    cloud = io.read_cloud(
        saved(tmp_path, "a.csv", "x;y;z;slope;code\n1,5;2;3;0,5;1_2\n4;5;6;NA;3\n7;8;9;;4\n")
    )
    assert_array_equal(cloud.fields["slope"], [0.5, np.nan, np.nan])
    assert cloud.fields["code"].tolist() == ["1_2", "3", "4"]


def test_awkward_files_are_right_or_ask_for_the_columns(shared_data):
    first = {"A": [11.911, 20.54, 5.041], "U": [512011.911, 5403020.54, 305.041], "mm": [11911, 20540, 5041]}
    kinds = {"ENH_sdxyz.csv": "U", "ENZ.csv": "U", "XYH.csv": "U", "ids_int_mm.txt": "mm"}
    columns = {"ids_int_mm.txt": "2,3,4", "xyz3.bin": "x,y,z"}
    refused = {
        "undercount.ply": "more than the 20",
        "excel_minmax.csv": "line 42",
        "pandas_tab.txt": "line 1",
    }
    for path in (shared_data / "awkward").iterdir():
        if path.name in (*columns, *refused):
            with pytest.raises(ValueError, match=refused.get(path.name, "--columns")):
                io.read_points(path)
        if path.name not in ("README.md", *refused):
            points = io.read_points(path, columns=columns.get(path.name))
            assert len(points) == 40, path.name
            assert points[0] == pytest.approx(first[kinds.get(path.name, "A")], rel=1e-7), path.name


@pytest.mark.parametrize(
    ("extra", "colour"),
    [
        ("10 20 30", [10, 20, 30]),
        ("1.0 0.2 0.0", [255, 51, 0]),
        ("10 20 30 255", [10, 20, 30]),
        ("0 0.6 -0.8 10 20 30", [10, 20, 30]),
        ("0 0.6 0.8", None),
        ("5 10 20 30", None),
    ],
)
def test_unnamed_colours_are_taken_only_when_one_reading_fits(tmp_path, extra, colour):
    colours = io.read_cloud(saved(tmp_path, "a.xyz", table("{x} {y} {z} " + extra))).colours
    assert_array_equal(colours, colour and np.tile(colour, (3, 1)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PLAIN * 300 + "1 2\n" + PLAIN, "line 901, '1 2'"),
        ("1 abc 3\n" + PLAIN, "line 1"),
        ("x,y,z\n#DIV/0!,2,3\n" + COMMAS, "line 2"),
        ("x,y,z\n" + COMMAS + "1,,3\n", "line 5"),
        (table("{x} {y} {z} 7") + "1 3 7\n", "line 4"),
        ("x;y;z\n1.234,5;2;3\n", "thousands"),
        ("1.234;999;12\n", "thousands"),
        ("1,234\t999\t12\n", "thousands"),
        ("x,y,z\n1,5,2,5,3,5\n", "decimal commas"),
        ("x,y,intensity\n" + COMMAS, "does not name x, y and z"),
        ("1 2\n3 4\n", "no row with three numbers"),
        (PLAIN.encode("utf-16")[:-1], "damaged"),
        (table("{i},{x},{y},{z}"), "may be an id.*1: '1', 2: '1.5'.*--columns 2,3,4"),
        ("7 11911 20540 5041\n3 10050 21627 5913\n", "may be an id"),
        (table("0 {i} {x} {y} {z}"), "may be an id"),
        (table("{x}m {y} {z} 0.5 0.5"), "three plain numbers"),
        ("lat,lon,alt\n" + COMMAS, "does not name.*'lat'"),
        ("x,y,Easting,Northing,Height\n" + table("1,2,{x},{y},{z}"), "once each"),
        ("0 1 2\n3 4 5\n6 7 9\n", "line 1.*heading"),
        (",0,1,2\n" + table("{i},{x},{y},{z}"), "line 1.*heading"),
        ("id,x,y,z\nMean,1,2,3\n" + table("{i},{x},{y},{z}"), "line 2"),
        ("x,y,pH\n" + COMMAS, "does not name"),
        ("2024 05 01 survey\n" + PLAIN, "line 1.*heading"),
        ("x,y,z\n" + COMMAS + "y,x,z\n" + COMMAS, "line 5"),
        ("id,x,y,z\n" + table("{i},{x},{y},{z}") + "Mittelwert,1,2,3\n", "line 5.*total"),
        ("name,x,y,z\n" + table("P{i},{x},{y},{z}") + "Total,1,2,3\n", "line 5.*total"),
        ("x,y,z,id\n" + table("{x},{y},{z},{i}") + "1,2,3,Mean\n", "line 5.*total"),
        ("id,x,y,z\n" + table("{i},{x},{y},{z}") + ",1,2,3\n", "line 5.*total"),
        ("1.5,2,3\n" * 20 + "30,40,60\n", "last row is the total"),
        (table("170000000{i}.25 {x} {y} {z}"), "may be an id"),
        ("ncols 3\nnrows 3\ncellsize 1\n" + PLAIN, "raster"),
        ("x,y,z\n" + COMMAS + "1,5,2.5,3.5\n", "line 5"),
        (PLAIN.replace(".", ",") * 200 + "1.234 2 3\n", "line 601"),
        (("1.5 2.5 " * 20 + "\n") * 3, "a row for each point"),
        ("2\n" + PLAIN, "more than the 2"),
    ],
    ids=lambda value: value[:16],
)
def test_faulty_or_ambiguous_tables_are_refused(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        io.read_points(saved(tmp_path, "a.csv", text))
