"""The universal refiner's look at the whole object: what each node is worth, and where it belongs.

The layers see only lengths and angles, and answer with gates on vectors that geometry offers. So the result
turns with the clouds.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sumi_refiner import ops
from sumi_refiner.geometry.surface import shrinkage, transform
from sumi_refiner.geometry.survey import MEASURED_NODES, NODES, PREDICTED_NODES, Survey, find_patches, seen_in
from sumi_refiner.geometry.symmetry import VIEWS
from sumi_refiner.geometry.vectors import along, cosines, log_length, squared
from sumi_refiner.nn.attention import Linear, zero_linear

NEIGHBOURS = 8
REGIONS = 64
PAIR_FEATURES = 37
PULLS = 4
SMOOTHED_MOVES = 6


class Verdict(NamedTuple):
    """What is decided for the nodes. Lengths are in the survey's frame.

    Attributes:
        log_weights: (B, NODES, V), how many copies to make of a node's points in each view, relatively.
        moves: (B, NODES, 3).
        shaping: (B, NODES, 3): how far to flatten its points, to draw them in, and to scatter their copies.
        mirror: (B, NODES), the view other than the identity that it trusts most.
        features: (B, NODES, V, width / 2).
        log_error: (B,), the estimated CD-L1 of the prediction, in point spacings.
        sure_gain: (B,), a cautious estimate of the share of it that refining will remove.
    """

    log_weights: Tensor
    moves: Tensor
    shaping: Tensor
    mirror: Tensor
    features: Tensor
    log_error: Tensor
    sure_gain: Tensor


class Surroundings(NamedTuple):
    """Each node's `neighbours` (B, NODES, k), and soft maps (B, R, NODES) to regions and back."""

    neighbours: Tensor
    to_regions: Tensor
    from_regions: Tensor

    def near(self, values: Tensor) -> Tensor:
        """The mean of (B, NODES, C) values over each node's neighbours."""
        return ops.gather_rows(values, self.neighbours).mean(dim=2)

    def regional(self, values: Tensor) -> Tensor:
        return self.from_regions.to(values.dtype) @ (self.to_regions.to(values.dtype) @ values)


class Mixer(nn.Module):
    """A residual MLP that also reads a node's neighbours, its region, and the whole scan and prediction."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.message = nn.Linear(width, width // 2)
        self.hidden, self.whole = nn.Linear(2 * width, width), nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, features: Tensor, around: Surroundings) -> Tensor:
        own = self.norm(features)
        message = self.message(own).relu()
        hidden = self.hidden(torch.cat([own, around.near(message), around.regional(message)], dim=2))
        return features + self.output((hidden + self.whole(_means(message))).relu())


class NodeNetwork(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.read = nn.Sequential(Linear(PAIR_FEATURES, half), nn.ReLU(), nn.Linear(half, half))
        self.view_context = nn.Linear(3 * half, half)
        self.trust = nn.Linear(half, 1, bias=False)
        self.merge = nn.Linear(2 * half, width)
        self.mixers = nn.ModuleList(Mixer(width) for _ in range(3))
        self.to_pairs = nn.ModuleList(nn.Linear(width, 2 * half) for _ in range(2))
        self.pair_norms = nn.ModuleList(nn.LayerNorm(half) for _ in range(2))
        self.pair_layers = nn.ModuleList(nn.Linear(half, half) for _ in range(2))
        self.pull_gates = zero_linear(half, PULLS + 1)
        self.read_moves = Linear(2 * SMOOTHED_MOVES, width)
        self.norm = nn.LayerNorm(width)
        self.node_head = zero_linear(width, SMOOTHED_MOVES + 3)
        self.weight_head, self.error_head = zero_linear(half, 1), zero_linear(2 * width, 2)

    def forward(self, survey: Survey, extra: Tensor | None = None) -> Verdict:
        """`extra` (B, NODES, width) is added to the nodes' features."""
        described, pulls, opposite = _describe(survey)
        around, kind = _surroundings(survey.nodes[..., :3].contiguous()), pulls.dtype

        pairs = self.read(described)
        by_view = pairs.relu().flatten(2)
        whole = _means(by_view).unflatten(2, (2, VIEWS, -1)).transpose(2, 3).flatten(3)
        regional = around.regional(by_view).view_as(pairs)
        pairs = pairs + self.view_context(torch.cat([regional, whole.expand(-1, NODES, -1, -1)], dim=3))
        seen = pairs.relu()
        mirrored = (self.trust(seen[:, :, 1:]).softmax(dim=2) * seen[:, :, 1:]).sum(dim=2)
        features = self.merge(torch.cat([seen[:, :, 0], mirrored.to(seen.dtype)], dim=2))
        features = self.mixers[0](features if extra is None else features + extra, around)
        features = self.mixers[1](features, around)

        pairs = self._update_pairs(0, pairs, features, opposite)
        gates, trust = self.pull_gates(pairs).to(kind).split([PULLS, 1], dim=3)
        shares = trust.softmax(dim=2)
        move = ((2 * gates * shares).permute(0, 2, 3, 1)[:, :, :, None] * pulls).sum(dim=(1, 2))
        moves = _smoothed(move, trust.amax(dim=2).sigmoid(), survey.nodes[..., 3:6].mT, around)
        fixed = moves.detach()
        read = torch.cat([log_length(fixed), cosines(fixed, fixed[:, :1])], dim=1)
        features = self.mixers[2](features + self.read_moves(read.mT), around)

        pairs, own = self._update_pairs(1, pairs, features, opposite), self.norm(features)
        gates, shaping = self.node_head(own).to(kind).split([SMOOTHED_MOVES, 3], dim=2)
        move = move + (gates.mT[:, :, None] * moves).sum(dim=1)
        log_weights = 7 * torch.tanh(self.weight_head(pairs)[..., 0].to(kind) / 2)
        log_error, sure_gain = self.error_head(_means(own)).to(kind)[:, 0].unbind(dim=1)
        return Verdict(
            log_weights,
            move.mT,
            shaping,
            1 + trust[:, :, 1:, 0].argmax(dim=2),
            pairs,
            log_error,
            sure_gain / 4,
        )

    def _update_pairs(self, turn: int, pairs: Tensor, features: Tensor, opposite: Tensor) -> Tensor:
        """Tell each pair about its own node, and about the node that lies where its view takes it."""
        own, other = self.to_pairs[turn](features).chunk(2, dim=2)
        told = self.pair_norms[turn](pairs + own[:, :, None] + ops.gather_rows(other.contiguous(), opposite))
        return told + self.pair_layers[turn](told.relu())


def _means(values: Tensor) -> Tensor:
    """(B, 1, 2 C): the means of (B, NODES, C) values over the predicted nodes, and over the measured ones."""
    return torch.cat(
        [part.mean(1, keepdim=True) for part in values.tensor_split([PREDICTED_NODES], 1)], dim=2
    )


def _surroundings(places: Tensor) -> Surroundings:
    centres = torch.cat([places[:, : REGIONS - 16], places[:, PREDICTED_NODES : PREDICTED_NODES + 16]], dim=1)
    nearness = (places.mT[..., None] - centres.mT[:, :, None]).square().sum(dim=1) / -8
    nearness = nearness.clamp(min=-40)  # Smaller weights would be denormal numbers, which are slow.
    return Surroundings(
        ops.knn_indices(places, places, NEIGHBOURS), nearness.mT.softmax(2), nearness.softmax(2)
    )


def _smoothed(move: Tensor, sureness: Tensor, normals: Tensor, around: Surroundings) -> Tensor:
    """(B, 6, 3, NODES): a (B, 3, NODES) move, its local and regional means, and their normal parts."""
    weighted = torch.cat([move.mT, torch.ones_like(sureness)], dim=2) * sureness
    with torch.autocast(move.device.type, enabled=False):
        sums = torch.stack([around.near(weighted), around.regional(weighted)], dim=1).mT
    moves = torch.cat([move[:, None], sums[:, :, :3] / (sums[:, :, 3:] + 0.02)], dim=1)
    return torch.cat([moves, along(normals[:, None], moves)], dim=1)


@torch.no_grad()
def _describe(survey: Survey) -> tuple[Tensor, Tensor, Tensor]:
    """Look at each node in each view.

    Returns:
        Features (B, NODES, V, PAIR_FEATURES); vectors (B, V, PULLS, 3, NODES) to the scan, to its tangent
        plane, and the same for the prediction; and (B, NODES, V) the predicted node nearest to each image.
    """
    places, views = survey.nodes[..., :3], survey.views
    batch, here = len(places), places.mT.contiguous()[:, None]
    images = (transform(places[:, None], views[:, :, :3]) + views[:, :, 3:]).flatten(1, 2)
    view = torch.arange(VIEWS, device=places.device)[:, None]

    predicted = survey.nodes[:, :PREDICTED_NODES]
    in_scan = ops.knn_indices(images, survey.scan.points, 1).view(batch, VIEWS, NODES)
    opposite = ops.knn_indices(images, predicted[..., :3].contiguous(), 1).view(batch, VIEWS, NODES)
    scan = find_patches(survey.scan_images, view, in_scan)
    own = find_patches(seen_in(views, predicted), view, opposite)

    to_scan, to_own = scan.point - here, own.centroid - here
    pulls = torch.stack([to_scan, along(scan.normal, to_scan), to_own, along(own.normal, to_own)], dim=2)
    lengths = log_length(pulls)
    normal = survey.nodes[..., 3:6].mT[:, None]
    owned = torch.zeros_like(places[..., 0], dtype=torch.int64)
    owned = owned.scatter_add(1, survey.owners, survey.real_candidates.long())
    node = torch.stack(
        [
            torch.arange(NODES, device=places.device).expand(batch, -1) >= PREDICTED_NODES,
            (owned * PREDICTED_NODES / survey.prediction.lengths[:, None] + 0.05).log() / 2,
            log_length(here)[:, 0],
        ],
        dim=1,
    )
    rows = torch.arange(MEASURED_NODES, device=places.device) % survey.scan.lengths[:, None]
    some = find_patches(survey.scan_images, view[:1], rows[:, None])
    roughness = squared(along(some.normal, some.centroid - some.point))
    whole = [
        survey.spacing.log() + 1,
        (survey.scan.lengths / survey.prediction.lengths).log().clamp(min=-5) / 2 + 1,
        (roughness + 1e-6).log().mean(dim=(1, 2, 3)) / 4 + 2,
    ]
    grain = (survey.grain + 0.005).log() / 2 + 0.75
    features = [
        lengths,
        lengths[:, :1, :2],
        ops.gather_rows(lengths[:, 0, :2].mT.contiguous(), opposite).mT,
        cosines(pulls, pulls[:, :1, 3:]),
        cosines(pulls[:, :, 1:2], pulls[:, :, 3:]),
        cosines(pulls[:, :, 1:2], pulls[:, :1, 1:2]),
        cosines(to_scan[:, :, None], (scan.centroid - scan.point)[:, :, None]),
        log_length((scan.centroid - scan.point)[:, :, None]),
        *(squared(patch.normal) for patch in (scan, own)),
        *((patch.normal * normal).sum(dim=2, keepdim=True).square() for patch in (scan, own)),
        *((patch.radius + 0.02).log() for patch in (scan, own, own._replace(radius=own.radius[:, :1]))),
        (ops.gather_rows(survey.scan_gaps[..., None], in_scan).mT + 0.02).log() / 2,
        node[:, None],
        grain[:, None],
        ops.gather_rows(grain.mT.contiguous(), opposite).mT,
        torch.stack(whole, dim=1)[:, None, :, None],
        (view == 0)[None, :, None].expand(batch, -1, -1, -1),
        (view == VIEWS - 1)[None, :, None].expand(batch, -1, -1, -1),
        (survey.misfits + 0.05).log()[..., None, None],
    ]
    features = [part.to(here.dtype).expand(-1, VIEWS, -1, NODES) for part in features]
    return (
        torch.cat(features, dim=2).permute(0, 3, 1, 2).contiguous(),
        pulls * shrinkage(squared(pulls), 6),
        opposite.mT,
    )
