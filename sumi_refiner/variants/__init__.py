"""The designs of the denoiser, a file each. `base.Variant` is their interface."""

from sumi_refiner.variants.base import Variant
from sumi_refiner.variants.local import Local
from sumi_refiner.variants.paper import Paper
from sumi_refiner.variants.universal import Universal

VARIANTS: dict[str, type[Variant]] = {"local": Local, "paper": Paper, "universal": Universal}
