"""The caller's settings that lower the precision of a matrix product."""

import torch
from torch import Tensor


def is_autocasting(tensor: Tensor) -> bool:
    """Whether autocast is on for the tensor's device."""
    if tensor.is_mps and not torch.amp.is_autocast_available("mps"):  # Asking torch 2.4 would be an error.
        return False
    return torch.is_autocast_enabled(tensor.device.type)


def rounds_products(tensor: Tensor) -> bool:
    """Whether a float32 product on the tensor's device may round its factors to TF32 or bf16."""
    if tensor.dtype != torch.float32 or not (tensor.is_cuda or tensor.is_cpu):
        return False
    if torch.compiler.is_compiling():  # A trace cannot read the setting, and may be run under another.
        return tensor.is_cuda
    library = torch.backends.cuda if tensor.is_cuda else torch.backends.mkldnn
    try:
        return library.matmul.fp32_precision in ("tf32", "bf16")
    except AttributeError:  # Before torch 2.9 there is one setting for all devices.
        return torch.get_float32_matmul_precision() != "highest"
