import chamfer  # noqa: F401

from tests.adapters.hosts import SmallAdaPoinTr

from .build import MODELS


class AdaPoinTr(SmallAdaPoinTr):
    def __init__(self, config):
        super().__init__()


MODELS["AdaPoinTr"] = AdaPoinTr
