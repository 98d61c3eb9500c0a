"""The local variant, wired by hand into the other networks of the PoinTr repository."""

import pytest
import torch
from torch.testing import assert_close

from benchmarks.real_hosts import build_host
from sumi_refiner import SUMIRefiner
from sumi_refiner.metrics import chamfer_l1
from tests.adapters.hosts import checkout_or_skip

# A submodule; (coarse, features, initial) from its output and the host's; width, up_factor and group_size.
RECIPES = {
    "PoinTr": ("base_model", lambda out, ret: (out[1], out[0], ret[1][:, :14336]), 384, 64, 8),
    "PCN": ("second_conv", lambda out, ret: (ret[0], out.amax(2)[:, None], ret[1]), 1024, 16, 8),
    "SnowFlakeNet": ("decoder.uppers.0", lambda out, ret: (out[0].mT, out[1].mT, ret[1]), 128, 32, 8),
}


@pytest.mark.parametrize("name", RECIPES)
def test_the_recipe_starts_as_the_host_and_learns(name, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self)  # two of the constructors call it
    source, pick, width, up_factor, group_size = RECIPES[name]
    torch.manual_seed(0)
    host, outputs = build_host(name, checkout_or_skip("AdaPoinTr"), config="PCN_models").eval(), []
    host.get_submodule(source).register_forward_hook(lambda _, __, output: outputs.append(output))
    target = 0.4 * torch.nn.functional.normalize(torch.randn(1, 16384, 3), dim=2)
    partial = target[:, target[0, :, 0] > 0][:, :2048]
    with torch.no_grad():
        ret = host(partial)
    coarse, features, initial = pick(outputs[0], ret)

    refiner = SUMIRefiner(keypoint_dim=width, up_factor=up_factor, group_size=group_size)
    optimizer, losses = torch.optim.AdamW(refiner.parameters(), 1e-3), []
    assert_close(refiner(coarse, features, partial=partial, initial=initial), initial)
    for _ in range(4):
        losses.append(chamfer_l1(refiner(coarse, features, partial=partial, initial=initial), target).mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
