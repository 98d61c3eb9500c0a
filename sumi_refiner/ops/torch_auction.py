"""The auction in plain torch, for any device: all bidders who hold nothing bid at once."""

import torch
from torch import Tensor

from sumi_refiner.ops.torch_backend import pairs_at_once


class DenseAuction:
    """See `ops.matching.Auction`. Each bid looks at every good."""

    def __init__(self, bidders: Tensor, goods: Tensor) -> None:
        self._bidders, self._goods = bidders, goods
        self._prices = goods.new_zeros(len(goods))

    def sell(self, step: float) -> Tensor:
        self._prices -= self._prices.min()
        waiting = torch.arange(len(self._goods), device=self._goods.device)
        owners = torch.full_like(waiting, -1)
        while len(waiting):
            offers, wanted = self._best_two(self._bidders[waiting])
            goods = wanted[:, 0]
            bids = self._prices[goods] + (offers[:, 1] - offers[:, 0] + step)
            self._prices.scatter_reduce_(0, goods, bids, "amax")
            highest = waiting.where(bids == self._prices[goods], -1)
            winners = torch.full_like(owners, -1).scatter_reduce_(0, goods, highest, "amax")
            won = winners[goods] == waiting
            waiting = owners[goods].where(won, waiting)  # A winner gives its place to whoever it outbid.
            waiting = waiting[waiting >= 0]
            owners = winners.where(winners >= 0, owners)
        return owners.argsort()

    def lower_bound(self) -> float:
        return (self._best_two(self._bidders)[0][:, 0] - self._prices).mean().item()

    def _best_two(self, bidders: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (n, 2) lowest offers to (n, 3) `bidders`, and their goods."""
        found = [
            ((some[:, None] - self._goods).norm(dim=2) + self._prices).topk(2, largest=False)
            for some in bidders.split(max(1, pairs_at_once(bidders) // len(self._goods)))
        ]
        return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])
