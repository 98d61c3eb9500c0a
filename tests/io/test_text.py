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
    "title with numbers": "Scan 3 of 12\nSite;North\n\n" + PLAIN,
    "empty rows": ",,\nx,y,z\n,,\n" + COMMAS.replace("\n", "\n,,\n\n"),
    "Excel's separator line": "sep=;\nX;Y;Z\n" + table("{x};{y};{z};"),
    "semicolons and decimal commas": table("{x};{y};{z}").replace(".", ","),
    "blanks and decimal commas": PLAIN.replace(".", ","),
    "quoted decimal commas": table('"{x}","{y}","{z}"').replace(".", ","),
    "reordered, with units": "Z (m)\tnormal_x\tX (m)\tY (m)\n" + table("{z}\t0\t{x}\t{y}"),
    "survey names": "Point,Northing,Easting,Elevation,Code\n" + table("{i},{y},{x},{z},kerb top"),
    "prefixed names": "t,pos.x,pos.y,pos.z\n" + table("0.5,{x},{y},{z}"),
    "ParaView": '"Scalars","Points:0","Points:1","Points:2"\n' + table("0.5,{x},{y},{z}"),
    "pandas": ",0,1,2\n" + table("{i},{x},{y},{z}"),
    "pandas without its index": "0,1,2\n" + COMMAS,
    "numpy's header": "# z y x\n" + table("{z} {y} {x}"),
    "ids and no header": table("{i},{x},{y},{z}"),
    "labels first": table("P{i} {x} {y} {z}"),
    "labels with numbers": table('{x},{y},{z},"a 1 2 3, b"'),
    "labels with line breaks": table('{x},{y},{z},"first\nsecond"'),
    "totals and a footer": "id,x,y,z\n" + table("{i},{x},{y},{z}") + "Total,1,2,3\nEnd of data\n",
    "two scans with counts": "2\n" + PLAIN.replace("\n665", "\n1\n665"),
    "Latin-1 title": "H\xf6he\n".encode("latin-1") + PLAIN.encode(),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_save_them(tmp_path, name):
    assert io.read_points(saved(tmp_path, "a.txt", TABLES[name])).tolist() == POINTS


def test_a_grid_is_not_taken_for_numbered_rows(tmp_path):
    points = io.read_points(saved(tmp_path, "a.xyz", "0 0 0.5 0.1\n1 0 0.6 0.2\n2 0 0.7 0.3\n"))
    assert points.tolist() == [[0, 0, 0.5], [1, 0, 0.6], [2, 0, 0.7]]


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
        ("1,234\t999\t12\n", "thousands"),
        ("x,y,z\n1,5,2,5,3,5\n", "semicolons"),
        ("x,y,intensity\n" + COMMAS, "no z column"),
        ("1 2\n3 4\n", "no row with three numbers"),
        (PLAIN.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: value[:16],
)
def test_faulty_or_ambiguous_tables_are_refused(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        io.read_points(saved(tmp_path, "a.csv", text))
