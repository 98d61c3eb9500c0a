"""A repair for hosts whose CD-L1 takes a square root, which has a NaN gradient on the target itself."""

from typing import Any

from torch import Tensor, nn

from sumi_refiner.metrics import chamfer_l1


class GuardedChamferL1(nn.Module):
    """The same value as the `original`, with a finite gradient."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return chamfer_l1(prediction, target).mean()


def guard_loss(host: Any) -> None:
    if type(host.loss_func).__name__ == "ChamferDistanceL1":
        host.loss_func = GuardedChamferL1(host.loss_func)


def restore_loss(host: Any) -> None:
    if isinstance(host.loss_func, GuardedChamferL1):
        host.loss_func = host.loss_func.original
