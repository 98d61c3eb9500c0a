import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sumi_refiner.geometry.surface import transform
from tests.networks import random_cloud, turned


class TensorCores(TorchDispatchMode):
    """Keeps ten bits of each float32 factor of a product, as TF32 does."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "bmm") and args[0].dtype == torch.float32:
            args = [factor.half().float() for factor in args]
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("setting", ["high", "medium"])
def test_transform_keeps_its_precision_when_products_are_rounded(setting):
    points, rotation = random_cloud(100), turned(0, 0.3) @ turned(1, 1.0)
    exact = (points.double() @ rotation.double()).float()
    torch.set_float32_matmul_precision(setting)
    try:
        with TensorCores():
            rounded, kept = points @ rotation, transform(points, rotation)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (rounded - exact).abs().max() > 1e-5
    torch.testing.assert_close(kept, exact, atol=1e-7, rtol=0)
