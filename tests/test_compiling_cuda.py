"""Inductor's own kernels around our searches. It takes a minute or more, so it has a file to itself."""

import torch

from sumi_refiner.metrics import chamfer_l1
from tests.networks import disturbed, refiner_inputs, small_refiner


def test_a_compiled_refiner_agrees_with_the_eager_one(card):
    refiner = disturbed(small_refiner()).eval().to(card)
    *inputs, scan = (tensor.to(card) for tensor in refiner_inputs())
    compiled = torch.compile(refiner, backend="inductor" if card == "cuda" else "eager")
    with torch.no_grad():
        assert chamfer_l1(compiled(*inputs, partial=scan), refiner(*inputs, partial=scan)).max() < 1e-3
