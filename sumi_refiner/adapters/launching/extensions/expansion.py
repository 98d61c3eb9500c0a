"""The `expansion_penalty` extension (Liu et al., 2020), which keeps each patch of adjacent rows compact.

Each edge of a patch's minimum spanning tree belongs to the end that is further from the tree's middle. That
point's penalty is the edge's length, if this exceeds `alpha` times the tree's mean, and otherwise 0.
"""

import torch
from torch import Tensor, nn

from sumi_refiner import ops


class ExpansionPenalty(nn.Module):
    def forward(self, input: Tensor, primitive_size: int, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
        """Penalties (B, N) of (B, N, 3), each one's neighbour (B, N) or -1, and the mean edge length (B,)."""
        points = input.float()
        penalties, neighbours, mean_lengths = _penalise(points, primitive_size, alpha)
        # The original's gradient is that of the squared length, and moves only the penalised end.
        squared = _edges(points, neighbours).square().sum(dim=2)
        return penalties + (squared - squared.detach()), neighbours, mean_lengths.mean(dim=1)


def forward_into(
    points: Tensor,
    primitive_size: int,
    neighbours: Tensor,
    penalties: Tensor,
    alpha: float,
    _adjacency: Tensor,
    _costs: Tensor,
    summed_mean_lengths: Tensor,
) -> None:
    """The extension's own call, which fills the caller's tensors."""
    found_penalties, found_neighbours, mean_lengths = _penalise(points, primitive_size, alpha)
    penalties.copy_(found_penalties)
    neighbours.copy_(found_neighbours)
    summed_mean_lengths += mean_lengths.sum(dim=1)


@torch.no_grad()
def backward_into(points: Tensor, grad_points: Tensor, grad_penalties: Tensor, neighbours: Tensor) -> None:
    grad_points += 2 * grad_penalties[..., None] * _edges(points, neighbours)


def _edges(points: Tensor, neighbours: Tensor) -> Tensor:
    """(B, N, 3), from each point's neighbour to the point, and zero where it has none."""
    others = ops.gather_rows(points.detach(), neighbours.long().clamp(min=0))
    return (points - others) * (neighbours >= 0)[..., None]


@torch.no_grad()
def _penalise(points: Tensor, size: int, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
    """Penalties (B, N), int32 neighbours (B, N), and each patch's mean edge length (B, N / size)."""
    batch, count, _ = points.shape
    if size < 2 or count % size:
        raise ValueError(f"primitive_size must be at least 2 and divide the {count} points, got {size}")
    patches = points.reshape(-1, size, 3)
    ends, lengths = _spanning_trees(patches)
    outer, inner = _outer_end_first(ends).unbind(dim=1)
    means = lengths.mean(dim=1, keepdim=True)
    too_long = lengths > alpha * means

    first_rows = torch.arange(0, count, size, device=points.device).repeat(batch)[:, None]
    penalties = torch.zeros_like(patches[..., 0]).scatter(1, outer, lengths * too_long)
    neighbours = outer.new_full(penalties.shape, -1).scatter(
        1, outer, (first_rows + inner).where(too_long, -1)
    )
    return penalties.view(batch, count), neighbours.view(batch, count).int(), means.view(batch, -1)


def _spanning_trees(patches: Tensor) -> tuple[Tensor, Tensor]:
    """Prim's algorithm on all (G, P, 3) patches at once: the edges' ends (G, 2, P - 1), and their lengths."""
    gaps = torch.full_like(patches[..., 0], torch.inf)
    nearest, joined = torch.zeros_like(gaps, dtype=torch.long), torch.zeros_like(gaps, dtype=torch.bool)
    last, ends, lengths = torch.zeros_like(nearest[:, :1]), [], []
    for _ in range(patches.shape[1] - 1):
        joined.scatter_(1, last, True)
        to_last = torch.linalg.vector_norm(patches - ops.gather_rows(patches, last), dim=2)
        nearest, gaps = last.where(to_last < gaps, nearest), gaps.minimum(to_last)
        length, last = gaps.masked_fill(joined, torch.inf).min(dim=1, keepdim=True)
        ends.append(torch.cat([last, nearest.gather(1, last)], dim=1))
        lengths.append(length)
    return torch.stack(ends, dim=2), torch.cat(lengths, dim=1)


def _outer_end_first(ends: Tensor) -> Tensor:
    """Order the ends (G, 2, E) of each edge by when they fall, as a tree's leaves are stripped in rounds."""
    ends = ends.sort(dim=1, descending=True).values  # Of the last two points, the later row falls.
    rows, standing = ends.flatten(1), torch.ones_like(ends[:, :1], dtype=torch.bool)
    swapped = ~standing
    for _ in range((ends.shape[2] + 1) // 2):
        degrees = torch.zeros_like(rows).scatter_add(1, rows, standing.expand_as(ends).flatten(1).long())
        first_is_leaf, second_is_leaf = (degrees.gather(1, rows).view_as(ends) == 1).chunk(2, dim=1)
        swapped = swapped | (standing & second_is_leaf & ~first_is_leaf)
        standing = standing & ~(first_is_leaf | second_is_leaf)
    return ends.flip(1).where(swapped, ends)
