"""Other coarse shapes that fit the same scan, each picked by a draw of noise."""

from torch import Tensor, nn
from torch.nn import functional

from sumi_refiner.nn.lstnet import IMAGES, affine_moves

DRAWS = 6
CODE_WIDTH = 6
HIDDEN = 128


class Alternatives(nn.Module):
    """Moves LSTNet's images by a code that all keypoints share, so that a whole part moves as one.

    Only the draw that is nearest to the truth is trained (Li and Malik, 2018). The draws then spread over
    the shapes that the scan allows, where a loss on each would pull them all to a blurred mean.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read = nn.Linear(width, HIDDEN)
        self.code = nn.Linear(CODE_WIDTH, HIDDEN, bias=False)
        self.affine = nn.Linear(HIDDEN, IMAGES * 12, bias=False)

    def forward(self, features: Tensor, keypoints: Tensor, codes: Tensor) -> Tensor:
        """The (B, D, 4 * K, 3) moves of the coarse points for Gaussian `codes` (B, D, CODE_WIDTH).

        `features` (B, K, width) and `keypoints` (B, K, 3) are LSTNet's. A code of zero moves nothing.
        """
        hidden = self.read(features)[:, None]
        push = self.code(codes.to(hidden.dtype))[:, :, None]
        change = functional.gelu(hidden + push) - functional.gelu(hidden)
        moves = affine_moves(keypoints[:, None], self.affine(change)).transpose(2, 3).flatten(2, 3)
        return functional.pad(moves, (0, 0, 0, keypoints.shape[1]))
