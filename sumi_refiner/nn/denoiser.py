"""What the refiner hands to either denoiser, and what it gets back."""

from typing import NamedTuple

from torch import Tensor

from sumi_refiner.geometry.surface import Surface


class Conditions(NamedTuple):
    """Everything known before x_t, in the denoiser's frame.

    `coarse` is (B, N, 3), and `start` (B, M, 3) holds the points that offsets are added to. The features are
    the host's, as `SUMIRefiner` takes them.
    """

    coarse: Tensor
    start: Tensor
    keypoint_features: Tensor | None
    symmetry_features: Tensor | None
    coarse_features: Tensor | None
    surface: Surface | None


class Prediction(NamedTuple):
    """x0 (B, M, 3), its `features` (B, M, width), and the `normals` (B, V, 3, M) of nearby planes."""

    points: Tensor
    features: Tensor
    normals: Tensor | None = None
