import numpy as np
import torch

from sumi_refiner import complete, metrics, ops
from sumi_refiner.data.augment import block, joined
from sumi_refiner.data.scanner import Camera, depth_scan
from sumi_refiner.geometry.shape import surface_points
from sumi_refiner.io import read_points
from sumi_refiner.weights import BUNDLED


def batch(points):
    return torch.tensor(points, dtype=torch.float32)[None]


def test_the_weights_are_under_ten_megabytes():
    assert (BUNDLED / "model.safetensors").stat().st_size <= 10**7


def test_a_stool_seen_from_one_side_gets_its_other_sides():
    legs = [block((0.08, 0.6, 0.08), (x, 0.3, z)) for x in (-0.4, 0.4) for z in (-0.25, 0.25)]
    stool = joined([block((1, 0.25, 0.7), (0, 0.725, 0)), *legs])
    scan = depth_scan(stool, Camera(azimuth=2.2, elevation=0.6))
    truth = batch(surface_points(stool, 16384, np.random.default_rng(0)))
    assert metrics.chamfer_l1(batch(scan), truth) > 0.03
    assert metrics.chamfer_l1(batch(complete(scan)), truth) < 0.012


def test_a_real_scan_of_a_carton_gets_its_far_walls(shared_data):
    scan = read_points(shared_data / "scans" / "pcl_milk_color.pcd")
    generated = complete(scan)[len(scan) :]
    gaps = ops.nearest(batch(generated), batch(scan))[0]
    # The carton is 0.1 wide and the camera is at the origin, so the far corner is about 0.1 from the scan.
    assert (gaps > 0.03).float().mean() > 0.1
    assert 0.07 < gaps.quantile(0.995) < 0.13
    assert (
        np.linalg.norm(generated[gaps[0] > 0.03], axis=1).mean() > np.linalg.norm(scan, axis=1).mean() + 0.04
    )
