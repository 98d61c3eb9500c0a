"""The `knn_cuda` extension."""

import torch
from torch import Tensor, nn

from sumi_refiner import ops


class KNN(nn.Module):
    """Euclidean distances and int64 indices of the `k` nearest reference points, without gradients.

    Maps (B, D, n) and (B, D, m) to two (B, k, m); `transpose_mode` swaps the last two axes of each.
    """

    def __init__(self, k: int, transpose_mode: bool = False) -> None:
        super().__init__()
        self.k = k
        self.transpose_mode = transpose_mode

    @torch.no_grad()
    def forward(self, ref: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        if self.transpose_mode:
            return self._search(ref.float(), query.float())
        distances, indices = self._search(ref.mT.float(), query.mT.float())
        return distances.mT.contiguous(), indices.mT.contiguous()

    def _search(self, points: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        if points.shape[-1] == 3:
            return ops.knn(queries, points, self.k)
        distances, indices = torch.cdist(queries, points).topk(self.k, largest=False)
        return distances, indices
