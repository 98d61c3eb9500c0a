"""The universal refiner's step for each point: cross-attention to its nearest noisy and measured points."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sumi_refiner.geometry.surface import fit_planes, shrinkage
from sumi_refiner.geometry.survey import Patches
from sumi_refiner.geometry.vectors import along, squared
from sumi_refiner.nn.attention import Linear, zero_linear

NEIGHBOURS = 8
DIRECTIONS = 12
FEATURES = 3 * DIRECTIONS + 13


class PointNetwork(nn.Module):
    """Moves each point by a gated sum of its directions. Lengths are in point spacings."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read = Linear(FEATURES, width)
        self.hidden = nn.Linear(width, width)
        self.gates = zero_linear(width, DIRECTIONS)

    def forward(
        self, context: Tensor, here: Tensor, undo: Tensor, offsets: Tensor, scan: Patches, time: Tensor
    ) -> Tensor:
        """The (B, 3, N) moves of the points `here` (B, 3, N).

        Args:
            context: (B, N, width), from each point's node.
            undo: (B, 3, N), the way back to the previous prediction.
            offsets: (B, 3, k, N), to the nearest other points of x_t, nearest first.
            scan: (B, 2, *, N), the nearest patch of the scan, and of its image in the point's mirror.
            time: (B,) t / T.
        """
        to_point = scan.point - here[:, None]
        to_centroid = scan.centroid - here[:, None]
        to_scan = torch.cat([to_point, along(scan.normal, to_point), along(scan.normal, to_centroid)], dim=1)
        with torch.no_grad():
            own, normal, numbers = _neighbourhood(offsets)
            directions = torch.cat([own, undo[:, None], to_scan], dim=1)
            sizes = directions.square().sum(dim=2) + 1e-3
            units = directions * sizes.rsqrt()[:, :, None]
            features = [
                sizes.log() / 4,
                (units * units[:, :1]).sum(dim=2),
                (units * units[:, -3:-2]).sum(dim=2),
                numbers,
                squared(scan.normal)[:, :, 0],
                (scan.normal * normal[:, None]).sum(dim=2).square(),
                (scan.radius[:, :, 0] + 0.05).log() / 2,
                time.sqrt()[:, None, None].expand(-1, 1, here.shape[2]),
            ]
            shrink = shrinkage(sizes[:, -6:], 8)
        hidden = functional.relu(self.read(torch.cat(features, dim=1).mT) + context, inplace=True)
        gates = self.gates(functional.relu(self.hidden(hidden), inplace=True)).mT.to(here.dtype).contiguous()
        of_own, of_undo, of_scan = gates[:, :, None].split([5, 1, 6], dim=1)
        pulled = (of_own * own).sum(dim=1) + (of_scan * shrink[:, :, None] * to_scan).sum(dim=1)
        return pulled + (1 + of_undo[:, 0]) * undo


def _neighbourhood(offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Five directions (B, 5, 3, N), the normal (B, 3, N) and six numbers (B, 6, N) of the neighbours."""
    to_centroid, normal = fit_planes(offsets)
    gaps = offsets.square().sum(dim=1, keepdim=True) + 1e-8
    spread = gaps.mean(dim=2, keepdim=True) + 1e-4
    relative, reach = gaps / spread, spread.sqrt()
    # Attention by distance at three scales. A negative gate on these spreads the points evenly.
    near = torch.exp(-1.5 * relative)
    nearer = near.square().square()
    units = offsets * gaps.rsqrt()
    crowds = torch.stack([(units * near).sum(dim=2), (units * nearer).sum(dim=2), units[:, :, 0]], dim=1)
    crowds = (crowds - along(normal[:, None], crowds)) * (reach.clamp(max=3).transpose(1, 2) / 2)
    own = torch.cat([along(normal, to_centroid)[:, None], to_centroid[:, None], crowds], dim=1)
    ranks = relative[:, 0, :6].sqrt()
    numbers = [squared(normal), spread[:, 0].log() / 2, ranks[:, :3], ranks[:, -1:]]
    return own, normal, torch.cat(numbers, dim=1)
