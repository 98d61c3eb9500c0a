import pytest
import torch

from sumi_refiner.geometry.frame import scan_frame
from sumi_refiner.geometry.surface import measure_surface
from tests.networks import box_corner, random_cloud, turned


@pytest.mark.parametrize("heading", [0, 0.3, 1.2, 2.5, 4.0, 5.5])
@pytest.mark.parametrize("tilt", [0, 0.5])
def test_any_pose_of_a_box_leads_back_to_the_same_frame(heading, tilt):
    box = box_corner()
    posed = box @ turned(1, heading) @ turned(0, tilt) * 40 + 7
    frame = scan_frame(measure_surface(posed))
    torch.testing.assert_close(frame.enter(posed), box, atol=0.02, rtol=0)
    torch.testing.assert_close(frame.leave(frame.enter(posed)), posed, atol=1e-4, rtol=0)


@pytest.mark.parametrize("extent", [(1, 1, 1), (1, 0, 1), (1, 1, 0), (0, 1, 0), (0, 0, 0)])
def test_shapes_without_two_faces_stay_upright(extent):
    axes = scan_frame(measure_surface(random_cloud(300) * torch.tensor(extent) + 1)).axes
    torch.testing.assert_close(axes @ axes.mT, torch.eye(3).expand(2, 3, 3))
    assert axes[:, 1, 1].tolist() == [1, 1]
