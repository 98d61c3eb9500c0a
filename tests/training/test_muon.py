import copy

import torch
from torch import nn

from sumi_refiner.training.muon import Muon


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(200, 48, generator=torch.Generator().manual_seed(0))).sub(1).square().mean().backward()
    optimizer.step()


def test_a_matrix_moves_along_the_orthogonal_factor_of_its_gradient():
    torch.manual_seed(0)
    layer = nn.Linear(48, 32)
    before = layer.weight.detach().clone()
    step(layer, Muon(layer, lr=0.1, weight_decay=0))
    left, _, right = torch.linalg.svd(layer.weight.grad, full_matrices=False)
    in_singular_basis = left.T @ (before - layer.weight) @ right.T / (0.1 * 0.2 * 48**0.5)
    torch.testing.assert_close(in_singular_basis, torch.eye(32), atol=0.35, rtol=0)


def test_a_restored_optimizer_goes_on_identically():
    model = nn.Sequential(nn.Linear(48, 64), nn.Linear(64, 3))
    optimizer = Muon(model, lr=0.01, weight_decay=0.1)
    step(model, optimizer)
    twin = copy.deepcopy(model)
    restored = Muon(twin, lr=0.01, weight_decay=0.1)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(model, optimizer)
    step(twin, restored)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
