"""The universal refiner's look at the whole object: what each node is worth, and where it belongs.

The layers see only lengths and angles, and answer with gates on vectors that geometry offers. So the result
turns with the clouds.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sumi_refiner import ops
from sumi_refiner.geometry.surface import shrinkage
from sumi_refiner.geometry.survey import MEASURED_NODES, NODES, PREDICTED_NODES, Patches, Survey, mapped
from sumi_refiner.geometry.symmetry import VIEWS
from sumi_refiner.geometry.vectors import along, cosines, log_length, squared
from sumi_refiner.nn.attention import Linear, zero_linear
from sumi_refiner.ops.fusion import average, fused, greatest, row_numbers
from sumi_refiner.ops.searches import Search, knn_together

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
        sure_gain: (B,), a cautious estimate of the share of it that refining will remove. Its sign decides.
    """

    log_weights: Tensor
    moves: Tensor
    shaping: Tensor
    mirror: Tensor
    features: Tensor
    log_error: Tensor
    sure_gain: Tensor


class Surroundings(NamedTuple):
    """Each node's `neighbours` (B, NODES, k), and soft maps from the nodes to regions and back.

    `to_regions` (B, R + 2, NODES) ends with two more means: of the predicted nodes, and of the measured ones.
    `from_regions` is (B, NODES, R).
    """

    neighbours: Tensor
    to_regions: Tensor
    from_regions: Tensor

    def pooled(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, R, C) means of (B, NODES, C) values by region, and the two others as (B, 1, 2 C)."""
        regional, whole = (self.to_regions.to(values.dtype) @ values).split([REGIONS, 2], dim=1)
        return regional, whole.flatten(1)[:, None]

    def spread(self, regional: Tensor) -> Tensor:
        """(B, NODES, C) values from those of the regions."""
        return self.from_regions.to(regional.dtype) @ regional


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
        regional, whole = around.pooled(message)
        hidden = self.hidden(
            torch.cat([own, _near(message, around.neighbours), around.spread(regional)], dim=2)
        )
        return features + self.output((hidden + self.whole(whole)).relu_())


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
        around, kind = _surroundings(survey), pulls.dtype

        pairs = self.read(described)
        # A node's shares of the regions sum to 1, so the layer can read the regions in place of the nodes.
        regional, whole = around.pooled(pairs.relu().flatten(2))
        halves = whole.unflatten(2, (2, VIEWS, -1)).expand(-1, REGIONS, -1, -1, -1).unbind(dim=2)
        context = self.view_context(torch.cat([regional.unflatten(2, (VIEWS, -1)), *halves], dim=3))
        pairs = pairs + around.spread(context.flatten(2)).view_as(pairs)
        seen = pairs.relu()
        features = self.merge(_own_and_mirrored(seen, self.trust(seen)).flatten(2))
        features = self.mixers[0](features if extra is None else features + extra, around)
        features = self.mixers[1](features, around)

        pairs = self._update_pairs(0, pairs, features, opposite)
        move, weighted, mirror = _pulled(self.pull_gates(pairs).to(kind), pulls)
        with torch.autocast(move.device.type, enabled=False):
            near = ops.gather_rows(weighted, around.neighbours).mean(dim=2)
            regional = around.spread(around.pooled(weighted)[0])
        moves, read = _smoothed(move, near, regional, survey.nodes[..., 3:6])
        features = self.mixers[2](features + self.read_moves(read), around)

        pairs, own = self._update_pairs(1, pairs, features, opposite), self.norm(features)
        gates, shaping = self.node_head(own).to(kind).split([SMOOTHED_MOVES, 3], dim=2)
        move, log_weights = _decided(moves, gates, self.weight_head(pairs)[..., 0].to(kind))
        whole = around.to_regions[:, REGIONS:].to(own.dtype) @ own
        log_error, sure_gain = self.error_head(whole.flatten(1)).to(kind).unbind(dim=1)
        return Verdict(log_weights, move, shaping, mirror, pairs, log_error, sure_gain / 4)

    def _update_pairs(self, turn: int, pairs: Tensor, features: Tensor, opposite: Tensor) -> Tensor:
        """Tell each pair about its own node, and about the node that lies where its view takes it."""
        own, other = self.to_pairs[turn](features).chunk(2, dim=2)
        told = self.pair_norms[turn](_told(pairs, own, other, opposite))
        return told + self.pair_layers[turn](told.relu())


# In these three, a kernel's points are the channels.
@fused("bmn, bs. -> bsn")
def _near(values: Tensor, neighbours: Tensor) -> Tensor:
    """The mean of (B, NODES, C) values over each node's neighbours."""
    return ops.gather_rows(values, neighbours).mean(dim=2)


@fused("bs.n, bsn, bmn, bs. -> bs.n")
def _told(pairs: Tensor, own: Tensor, other: Tensor, opposite: Tensor) -> Tensor:
    return pairs + own[:, :, None] + ops.gather_rows(other.contiguous(), opposite)


@fused("bs.n, bs.. -> bs.n")
def _own_and_mirrored(seen: Tensor, trust: Tensor) -> Tensor:
    """(B, NODES, 2, C): the first of (B, NODES, V, C) views, and the others' mean by their `trust`."""
    own, others = seen.split([1, VIEWS - 1], dim=2)  # The gradient of each slice would be as large as `seen`.
    mirrored = (trust[:, :, 1:].softmax(dim=2) * others).sum(dim=2, keepdim=True)
    return torch.cat([own, mirrored.to(seen.dtype)], dim=2)


def _surroundings(survey: Survey) -> Surroundings:
    places = survey.nodes[..., :3]
    centres = torch.cat([places[:, : REGIONS - 16], places[:, PREDICTED_NODES : PREDICTED_NODES + 16]], dim=1)
    nearness, halves = _nearness(places, centres)
    to_regions = torch.cat([nearness.softmax(2), halves], dim=1)
    return Surroundings(survey.neighbours, to_regions, nearness.softmax(1).mT)


@fused("bn., bs. -> bsn, b.n")
def _nearness(places: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes' (B, R, NODES) log-weights in the regions, and (B, 2, NODES) weights in the two halves."""
    nearness = (places.mT[:, :, None] - centres.mT[..., None]).square().sum(dim=1) / -8
    measured = (row_numbers(places, 1) >= PREDICTED_NODES).to(places.dtype).expand(len(places), -1)
    halves = torch.stack([(1 - measured) / PREDICTED_NODES, measured / MEASURED_NODES], dim=1)
    return nearness.clamp(min=-40), halves  # Smaller weights would be denormal numbers, which are slow.


@fused("bn.., b...n -> b.n, bn., bn")
def _pulled(scores: Tensor, pulls: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The (B, 3, NODES) move, (B, NODES, 4) [move, 1] times its sureness, and the best mirror."""
    gates, trust = scores.split([PULLS, 1], dim=3)
    pulls = pulls * shrinkage(squared(pulls), 6)
    move = ((2 * gates * trust.softmax(dim=2)).permute(0, 2, 3, 1)[:, :, :, None] * pulls).sum(dim=(1, 2))
    sureness = trust.amax(dim=2).sigmoid()
    weighted = torch.cat([move.mT, torch.ones_like(sureness)], dim=2) * sureness
    return move, weighted, 1 + trust[:, :, 1:, 0].argmax(dim=2)


@fused("b.n, bn., bn., bn. -> b..n, bn.")
def _smoothed(move: Tensor, near: Tensor, regional: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
    """(B, 6, 3, NODES): a move, its local and regional means, and their normal parts; and their features."""
    sums = torch.stack([near, regional], dim=1).mT
    moves = torch.cat([move[:, None], sums[:, :, :3] / (sums[:, :, 3:] + 0.02)], dim=1)
    moves = torch.cat([moves, along(normals.mT[:, None], moves)], dim=1)
    fixed = moves.detach()
    return moves, torch.cat([log_length(fixed), cosines(fixed, fixed[:, :1])], dim=1).mT


@fused("b..n, bn., bn. -> bn., bn.")
def _decided(moves: Tensor, gates: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    return (moves[:, 0] + (gates.mT[:, :, None] * moves).sum(dim=1)).mT, 7 * torch.tanh(scores / 2)


@torch.no_grad()
def _describe(survey: Survey) -> tuple[Tensor, Tensor, Tensor]:
    """Look at each node in each view.

    Returns:
        Features (B, NODES, V, PAIR_FEATURES); vectors (B, V, PULLS, 3, NODES) to the scan, to its tangent
        plane, and the same for the prediction; and (B, NODES, V) the predicted node nearest to each image.
    """
    nodes, scan, lengths = survey.nodes, survey.scan, survey.prediction.lengths
    images, predicted = _images(survey.views, nodes).flatten(1, 2), nodes[:, :PREDICTED_NODES]
    nearest = knn_together(Search(images, scan.points, 1), Search(images, predicted[..., :3], 1))
    in_scan, opposite = (rows.view(len(nodes), VIEWS, NODES) for rows in nearest)
    pulls, found = _look(
        survey.views, nodes, in_scan, opposite, survey.scan_patches, survey.scan_gaps, predicted
    )
    owned = torch.zeros_like(opposite[:, 0]).scatter_add_(1, survey.owners, survey.real_candidates)
    whole = _whole(
        survey.scan_patches, scan.lengths[:, None].expand(-1, MEASURED_NODES), lengths, survey.spacing
    )
    in_view, as_it_is = (pulls, found, opposite, survey.misfits), (pulls[:, 0], found[:, 0], survey.grain)
    features = _features(*in_view, *as_it_is, pulls[:, 0], survey.grain, nodes, owned, lengths, whole)
    return features, pulls, opposite.mT


@fused("bs.., bn. -> bsn.")
def _images(views: Tensor, nodes: Tensor) -> Tensor:
    return mapped(nodes[:, None, :, :3].mT, views[..., None]).mT


@fused("bs.., bn., bsn, bsn, bm., bm, bm. -> bs..n, bs.n")
def _look(
    views: Tensor,
    nodes: Tensor,
    in_scan: Tensor,
    opposite: Tensor,
    scan_patches: Tensor,
    scan_gaps: Tensor,
    predicted: Tensor,
) -> tuple[Tensor, Tensor]:
    """The pulls, and (B, V, 9, NODES) features, of the patches that are nearest to each image."""
    here, normal = nodes[..., :6].mT.contiguous()[:, None].chunk(2, dim=2)
    maps = views[..., None]
    scan, own = Patches.at(scan_patches, in_scan).seen_in(maps), Patches.at(predicted, opposite).seen_in(maps)

    to_scan, to_own, inwards = (
        scan.point - here,
        own.centroid - here,
        (scan.centroid - scan.point)[:, :, None],
    )
    pulls = torch.stack([to_scan, along(scan.normal, to_scan), to_own, along(own.normal, to_own)], dim=2)
    features = [
        cosines(to_scan[:, :, None], inwards),
        log_length(inwards),
        *(squared(patch.normal) for patch in (scan, own)),
        *((patch.normal * normal).sum(dim=2, keepdim=True).square() for patch in (scan, own)),
        *((patch.radius + 0.02).log() for patch in (scan, own)),
        (ops.gather_rows(scan_gaps[..., None], in_scan).mT + 0.02).log() / 2,
    ]
    return pulls, torch.cat(features, dim=2)


@fused("bm., bn, b, b -> b.")
def _whole(scan_patches: Tensor, scan_lengths: Tensor, lengths: Tensor, spacing: Tensor) -> Tensor:
    """(B, 3) features of the pair. `scan_lengths` is repeated for as many patches as tell its roughness."""
    some = Patches.at(scan_patches, row_numbers(scan_lengths, 1) % scan_lengths)
    roughness = squared(along(some.normal, some.centroid - some.point))
    whole = [
        spacing.log() + 1,
        (greatest(scan_lengths, 1)[:, 0] / lengths).log().clamp(min=-5) / 2 + 1,
        average((roughness + 1e-6).log(), 2)[:, 0, 0] / 4 + 2,
    ]
    return torch.stack(whole, dim=1)


@fused("bs..n, bs.n, bsn, bs, b..n, b.n, b.n, b..m, b.m, bn., bn, b, b. -> bns.")
def _features(
    pulls: Tensor,
    found: Tensor,
    opposite: Tensor,
    misfits: Tensor,
    own_pulls: Tensor,
    own_found: Tensor,
    grain: Tensor,
    all_pulls: Tensor,
    all_grain: Tensor,
    nodes: Tensor,
    owned: Tensor,
    lengths: Tensor,
    whole: Tensor,
) -> Tensor:
    """Set each view beside the node as it is (`own_`), and beside the opposite node (from `all_`)."""

    def at_opposite(values: Tensor) -> Tensor:
        return ops.gather_rows(values.mT.contiguous(), opposite).mT

    def scaled(grain: Tensor) -> Tensor:
        return (grain + 0.005).log() / 2 + 0.75

    own_pulls, view = own_pulls[:, None], row_numbers(pulls, 1, "s")[None, :, None, None]
    features = [
        log_length(pulls),
        log_length(own_pulls[:, :, :2]),
        at_opposite(log_length(all_pulls[:, :2])),
        cosines(pulls, own_pulls[:, :, 3:]),
        cosines(pulls[:, :, 1:2], pulls[:, :, 3:]),
        cosines(pulls[:, :, 1:2], own_pulls[:, :, 1:2]),
        found[:, :, :-1],
        own_found[:, None, -2:-1],
        found[:, :, -1:],
        (row_numbers(nodes, 1) >= PREDICTED_NODES)[None, None, None],
        (owned * PREDICTED_NODES / lengths[:, None] + 0.05).log()[:, None, None] / 2,
        log_length(nodes[:, None, None, :, :3].mT),
        scaled(grain)[:, None],
        at_opposite(scaled(all_grain)),
        whole[:, None, :, None],
        view == 0,
        view == VIEWS - 1,
        (misfits + 0.05).log()[..., None, None],
    ]
    batch, views, _, count = found.shape
    features = [part.to(found.dtype).expand(batch, views, -1, count) for part in features]
    return torch.cat(features, dim=2).permute(0, 3, 1, 2).contiguous()
