"""PointAttN, of github.com/ohhhyeahhh/PointAttN."""

from typing import Any

from torch import Tensor

from .host import HostAdapter


class PointAttNAdapter(HostAdapter):
    """Its `forward` takes the ground truth, and in training returns the dense cloud's loss in its place."""

    known_by = ("encoder.sa1", "refine.ratio", "refine1.ratio", "refine1.conv_delta")
    dense_from = "refine1"

    def run(self, host: Any, x: Tensor, gt: Tensor | None = None, is_training: bool = True) -> Any:
        if gt is not None:
            return super().run(host, x, gt, is_training)
        # `train`, `evaluate` and `refiner_loss` give a scan alone. The scores against it are dropped.
        scan = self.scan(x)
        result = super().run(host, scan.mT.contiguous(), scan, False)
        return result["out1"], result["out2"]
