"""Putting a model where the user asked."""

from typing import TypeVar

import torch
from torch import nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def to_device(model: ModuleT, device: str | None) -> ModuleT:
    """`model` on `device`: by default the GPU if there is one."""
    try:
        return model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, AssertionError) as error:  # torch asserts that it was built for the device
        raise ValueError(f"device {device!r} cannot be used ({str(error).split('.')[0]}); try cpu") from error
