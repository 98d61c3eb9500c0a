"""PoinTr's earth mover's distance, which its `--test` prints beside the benchmark's own metrics."""

from torch import Tensor, nn

from sumi_refiner.ops.clouds import checked_pair, gather_rows
from sumi_refiner.ops.dispatch import find_matching


class EMD(nn.Module):
    """The matching of `metrics.emd`.

    The original stops its auction after `iters` rounds and lets the points that are left share partners, so
    its figure is not this one.
    """

    def forward(self, a: Tensor, b: Tensor, eps: float, iters: int) -> tuple[Tensor, Tensor]:
        """Return the (B, n) squared distances of (B, n, 3) `a` to its partners in `b`, and their rows."""
        first, second = checked_pair(("a", "b"), (a, b), (None, None))
        rows, partners = find_matching(first, second, None)
        offsets = gather_rows(first.points, rows) - gather_rows(second.points, partners)
        return offsets.square().sum(2), partners.int()
