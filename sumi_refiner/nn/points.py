"""The universal refiner's step for each point: cross-attention to its nearest noisy and measured points."""

import torch
from torch import Tensor, nn

from sumi_refiner.geometry.surface import fit_planes, offsets_to, shrinkage
from sumi_refiner.geometry.survey import Patches, Survey, mapped, maps_of
from sumi_refiner.geometry.vectors import along, squared
from sumi_refiner.nn.attention import Linear, zero_linear
from sumi_refiner.ops.fusion import fused
from sumi_refiner.ops.searches import Search, knn_together

NEIGHBOURS = 8
DIRECTIONS = 12
UNDO = 5  # Which of them leads back to the previous prediction.
FEATURES = 3 * DIRECTIONS + 13


class PointNetwork(nn.Module):
    """Moves each point by a gated sum of its directions. Lengths are in point spacings."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read = Linear(FEATURES, width)
        self.hidden = nn.Linear(width, width)
        self.gates = zero_linear(width, DIRECTIONS)

    def forward(
        self, survey: Survey, context: Tensor, mirror: Tensor, here: Tensor, undo: Tensor, time: Tensor
    ) -> Tensor:
        """The (B, N, 3) moves of the points `here` (B, 3, N), which are in the survey's frame.

        Args:
            context: (B, N, width), from each point's node.
            mirror: (B, N), the view in which each looks for the scan's image.
            undo: (B, N, 3), the way back to the previous prediction.
            time: (B,) t / T.
        """
        rows, images = _with_images(here.detach(), survey.views, mirror)
        others, in_scan, image_in_scan = knn_together(
            Search(rows, rows, NEIGHBOURS + 1, survey.prediction.lengths),
            Search(rows, survey.scan.points, 1),
            Search(images, survey.scan.points, 1),
        )
        features, directions = _describe(
            here,
            undo,
            rows,
            others[..., 1:],
            survey.scan_patches,
            in_scan,
            image_in_scan,
            survey.views,
            mirror,
            survey.spacing,
            time,
        )
        # With more axes a layer returns a view, and changing one in place costs the backward pass a copy.
        hidden = self.read(features.flatten(0, 1)).add_(context.flatten(0, 1)).relu_()
        gates = self.gates(self.hidden(hidden).relu_()).unflatten(0, features.shape[:2])
        return _moves(gates.to(here.dtype), directions)


@fused("b.n, b..., bn -> bn., bn.")
def _with_images(here: Tensor, views: Tensor, mirror: Tensor) -> tuple[Tensor, Tensor]:
    """The points and their images, both (B, N, 3)."""
    return here.mT.contiguous(), mapped(here, maps_of(views, mirror)).mT


@fused("b.n, bn., bm., bn., bm., bn., bn., b..., bn, b, b -> bn., bn..")
def _describe(
    here: Tensor,
    undo: Tensor,
    points: Tensor,
    others: Tensor,
    scan_patches: Tensor,
    in_scan: Tensor,
    image_in_scan: Tensor,
    views: Tensor,
    mirror: Tensor,
    spacing: Tensor,
    time: Tensor,
) -> tuple[Tensor, Tensor]:
    """The (B, N, FEATURES) of each point, and its (B, N, DIRECTIONS, 3).

    Args:
        others: (B, N, k), the nearest other rows of `points`, nearest first.
        in_scan, image_in_scan: (B, N, 1), the `scan_patches` nearest to the point and to its image.
    """
    in_spacings = (1 / spacing)[:, None, None, None]
    direct, mirrored = (Patches.at(scan_patches, rows[..., 0]) for rows in (in_scan, image_in_scan))
    pairs = zip(direct, mirrored.seen_in(maps_of(views, mirror)), strict=True)
    scan = Patches(*(torch.stack(pair, dim=1) for pair in pairs))
    to_point, to_centroid = ((place - here[:, None]) * in_spacings for place in (scan.point, scan.centroid))
    to_scan = torch.cat([to_point, along(scan.normal, to_point), along(scan.normal, to_centroid)], dim=1)
    with torch.no_grad():
        own, normal, numbers = _neighbourhood(offsets_to(here.mT, points, others) * in_spacings)
        directions = torch.cat([own, undo.mT[:, None], to_scan], dim=1)
        sizes = directions.square().sum(dim=2) + 1e-3
        units = directions * sizes.rsqrt()[:, :, None]
        features = [
            sizes.log() / 4,
            (units * units[:, :1]).sum(dim=2),
            (units * units[:, -3:-2]).sum(dim=2),
            numbers,
            squared(scan.normal)[:, :, 0],
            (scan.normal * normal[:, None]).sum(dim=2).square(),
            ((scan.radius * in_spacings)[:, :, 0] + 0.05).log() / 2,
            time.sqrt()[:, None, None].expand(-1, 1, here.shape[2]),
        ]
        shrink = shrinkage(sizes[:, -6:, None], 8)
    directions = torch.cat([own, undo.mT[:, None], shrink * to_scan], dim=1)
    return torch.cat(features, dim=1).mT, directions.permute(0, 3, 1, 2)


@fused("bn., bn.. -> bn.")
def _moves(gates: Tensor, directions: Tensor) -> Tensor:
    """With every gate at zero, a point goes back to the previous prediction."""
    gates, directions = gates.mT.contiguous(), directions.permute(0, 2, 3, 1)
    return ((gates[:, :, None] * directions).sum(dim=1) + directions[:, UNDO]).mT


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
