"""Patched hosts on a card. The real ones take part where their checkouts are named."""

import copy

import pytest
import torch

from sumi_refiner.adapters import patch
from sumi_refiner.metrics import chamfer_l1
from tests.adapters.hosts import REAL, SMALL, new_batch, new_host, training_loss
from tests.networks import VARIANTS


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", [*SMALL[:2], *REAL])
def test_a_patched_host_scores_as_on_the_cpu_and_trains_under_autocast(card, kind, variant):
    options = {"num_inference_steps": 2} if variant == "paper" else {}
    model = patch(new_host(kind).to(card), variant=variant, **options)
    partial, target = new_batch(kind)
    with torch.no_grad():
        expected = chamfer_l1(copy.deepcopy(model).cpu()(partial)[-1], target)
        partial, target = partial.to(card), target.to(card)
        torch.testing.assert_close(chamfer_l1(model(partial)[-1], target).cpu(), expected, rtol=0.1, atol=0)

    # In a rehearsal, a CPU that emulates bf16 would take minutes over the real hosts.
    with torch.autocast(card, torch.bfloat16, enabled=card == "cuda" or kind in SMALL):
        loss = training_loss(model, model.train()(partial), target)
    loss.backward()
    gradient = torch.cat([each.grad.flatten() for each in model.fine.parameters() if each.grad is not None])
    assert gradient.isfinite().all() and gradient.any()
