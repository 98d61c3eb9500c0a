import itertools
import sys

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from benchmarks.real_hosts import find_checkout
from sumi_refiner.adapters import patch
from tests.adapters.hosts import REAL, SMALL, new_batch, new_host, training_loss


def train_each_way(rank, cases, folder):
    """Two steps as the hosts' runners take them, with `get_loss` outside the wrapper."""
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    weights = []
    for kind, (variant, stage), frozen in cases:
        model = patch(new_host(kind), freeze_host=frozen, variant=variant, stage=stage, width=16).train()
        wrapped = DistributedDataParallel(model, find_unused_parameters=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        start = parameters_to_vector(model.fine.parameters())
        for step in range(2):
            partial, target = new_batch(kind, seed=2 * step + rank)
            optimizer.zero_grad()
            training_loss(model, wrapped(partial), target).backward()
            optimizer.step()
        refiner_moved = not torch.equal(start, parameters_to_vector(model.fine.parameters()))
        weights.append((refiner_moved, parameters_to_vector(model.parameters()).detach()))
    torch.save(weights, folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback for Gloo")
def test_two_ranks_with_different_data_stay_identical(tmp_path):
    kinds = SMALL[:2] + [kind for kind in REAL if find_checkout(kind.split()[1])]
    designs = [("local", "dense"), ("paper", "dense"), ("paper", "fine"), ("paper", "coarse")]
    cases = list(itertools.product(kinds, designs, [False, True]))
    torch.multiprocessing.spawn(train_each_way, (cases, tmp_path), nprocs=2)

    ranks = [torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2)]
    for case, (refiner_moved, first), (_, second) in zip(cases, *ranks, strict=True):
        assert refiner_moved and first.isfinite().all() and torch.equal(first, second), case
