import pytest
import torch

from sumi_refiner.ops.numba_backend.auction import TreeAuction
from sumi_refiner.ops.torch_auction import DenseAuction
from tests.ops.cases import clouds


@pytest.mark.parametrize("seed", range(3))
def test_the_trees_bound_is_that_of_looking_at_every_good(seed):
    """A box that is wrongly ruled out would raise the bound, and so void the guarantee."""
    bidders, goods = (cloud[0] for cloud in clouds("scattered", 700, 700, seed)[:2])
    goods = goods ** (1 + seed)
    tree, dense = TreeAuction(bidders, goods), DenseAuction(bidders, goods)
    for step in (0.1, 0.02, 0.004):
        held = tree.sell(step)
        assert torch.equal(held.sort().values, torch.arange(700))
        dense._prices[tree._rows[:700]] = torch.from_numpy(tree._prices[:700])
        assert tree.lower_bound() == pytest.approx(dense.lower_bound(), abs=1e-6)
        offers = (bidders[:, None] - goods).norm(dim=2) + dense._prices
        assert (offers[range(700), held] - offers.amin(1)).max() <= step + 1e-6
