from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trimesh
from numpy.testing import assert_array_equal

from sumi_refiner import io

POINTS = np.arange(60, dtype=np.float32).reshape(20, 3)


class Pointclouds(list):
    """As much of pytorch3d's class as is used."""

    def points_list(self):
        return self


@pytest.mark.parametrize(
    ("held", "dtype"),
    [
        (POINTS, np.float32),
        (POINTS.astype(np.float16), np.float16),
        (POINTS.astype(int).tolist(), np.float64),
        (POINTS.reshape(4, 5, 3), np.float32),
        (np.c_[POINTS, -POINTS], np.float32),
        (np.rec.fromarrays([np.ones(20), *POINTS.T[::-1]], names="id,Z,Y,X"), np.float64),
        (torch.tensor(POINTS, requires_grad=True), np.float32),
        (torch.tensor(POINTS).bfloat16(), np.float32),
        (Pointclouds([torch.tensor(POINTS)]), np.float32),
        (SimpleNamespace(points=POINTS), np.float32),
        (trimesh.PointCloud(POINTS), np.float64),
        (trimesh.Trimesh(POINTS, [[0, 1, 2]], process=False), np.float64),
        (io.Cloud(POINTS.astype(float)), np.float64),
    ],
)
def test_what_people_hold_becomes_points(held, dtype):
    assert_array_equal(io.as_points(held), POINTS.astype(dtype), strict=True)


def test_masked_rows_are_not_finite():
    assert np.isnan(io.as_points(np.ma.masked_less(POINTS, 3))).sum(axis=1).tolist() == [3] + [0] * 19


@pytest.mark.parametrize(
    ("held", "cause"),
    [
        (POINTS.T, "channels-first"),
        (POINTS[:, :2], r"\(20, 2\)"),
        ("scan.ply", "got str"),
        ({"points": POINTS}, "got dict"),
        ([[1, 2, 3], [4]], "got list"),
        (Pointclouds([POINTS, POINTS]), "2 clouds"),
    ],
)
def test_anything_else_is_named(held, cause):
    with pytest.raises(ValueError, match=f"partial .*{cause}"):
        io.as_points(held, "partial")
