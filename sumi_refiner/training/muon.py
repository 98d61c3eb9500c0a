"""Muon (Jordan et al., 2024): momentum whose update to each weight matrix is orthogonalised."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
# Of the learning rate. At the whole of it, output layers shake the points more than they move them.
ADAMW_SHARE = 0.25
THINNEST = 32  # Thinner matrices are input and output layers.


class Muon(torch.optim.AdamW):
    """Muon for a model's weight matrices, and AdamW for its vectors and its thinnest matrices.

    Muon's updates are scaled to the usual size of AdamW's, so that one learning rate sets both.
    torch has a Muon of its own only from 2.9, and that takes matrices alone.
    """

    def __init__(self, model: nn.Module, lr: float, weight_decay: float) -> None:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if not _suits_muon(p)], "weight_decay": 0.0},
            {"params": [p for p in trained if _suits_muon(p)]},
        ]
        super().__init__(groups, lr=lr, betas=(0.9, 0.98), weight_decay=weight_decay, foreach=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        matrices = self.param_groups.pop()
        rate = self.param_groups[0]["lr"]
        self.param_groups[0]["lr"] = ADAMW_SHARE * rate
        try:
            super().step()
        finally:
            self.param_groups[0]["lr"] = rate
            self.param_groups.append(matrices)

        by_shape = defaultdict(list)
        for parameter in matrices["params"]:
            if parameter.grad is not None:
                by_shape[parameter.shape].append(parameter)
        for parameters in by_shape.values():
            directions = _orthogonalised(torch.stack([self._nesterov(p).flatten(1) for p in parameters]))
            rate = matrices["lr"] * 0.2 * max(directions.shape[1:]) ** 0.5
            for parameter, direction in zip(parameters, directions, strict=True):
                parameter.mul_(1 - matrices["lr"] * matrices["weight_decay"])
                parameter.add_(direction.reshape_as(parameter), alpha=-rate)
        return loss

    def _nesterov(self, parameter: Tensor) -> Tensor:
        assert parameter.grad is not None
        state = self.state[parameter]
        if not state:
            # AdamW's loader expects a step in every parameter's state.
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
        return parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM), MOMENTUM)


def _suits_muon(parameter: Tensor) -> bool:
    return parameter.ndim >= 2 and min(parameter.flatten(1).shape) >= THINNEST


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Push the singular values of (B, R, C) matrices towards 1 with a quintic Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).contiguous()
    if x.is_cuda:  # bf16 is precise enough, but most CPUs emulate it, at a fraction of float32's speed.
        x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
