"""Running a caller's model for its result alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Run without gradients in eval mode, then give each of the model's modules its own mode back."""
    modes = {module: module.training for module in model.modules()}
    if not any(modes.values()):  # Setting every module's mode twice takes milliseconds.
        modes = {}
    try:
        if modes:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
