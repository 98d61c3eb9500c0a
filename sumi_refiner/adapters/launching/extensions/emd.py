"""PoinTr's earth mover's distance, which its `--test` prints beside the benchmark's own metrics."""

import logging

import torch
from torch import Tensor, nn

logger = logging.getLogger(__name__)


class UncomputedEMD(nn.Module):
    """Answers NaN, and says so once.

    The original stops an auction after a fixed number of rounds, so no other solver would give its figure.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_warned = False

    def forward(self, a: Tensor, b: Tensor, eps: float, iters: int) -> tuple[Tensor, Tensor]:
        """Return NaN distances (B, n) and an assignment (B, n) of -1."""
        if a.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                "Training on EMD needs the host's 'emd' extension: compile and install it."
            )
        if not self.has_warned:
            logger.warning(
                "EMD is not computed and is shown as nan: it needs the host's compiled 'emd' extension."
            )
            self.has_warned = True
        return a.new_full(a.shape[:2], torch.nan), a.new_full(a.shape[:2], -1, dtype=torch.int32)
