"""Stand-ins, built on `sumi_refiner.ops`, for the CUDA extensions that completion repositories import."""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from . import chamfer, emd, knn, pointnet2

# For each extension: the modules that stand in for it, and what they hold.
# Where a host's Python wrapper is tied to CUDA, the wrapper is replaced too.
_STAND_INS: dict[str, dict[str, Mapping[str, Any]]] = {
    "chamfer": {"chamfer": {"forward": chamfer.forward, "backward": chamfer.backward}},
    "chamfer_3D": {"chamfer_3D": {"forward": chamfer.forward_into, "backward": chamfer.backward_into}},
    "pointnet2_ops": {
        "pointnet2_ops": {"__path__": []},
        "pointnet2_ops.pointnet2_utils": pointnet2.OPERATORS
        | {"furthest_point_sample": pointnet2.furthest_point_sample_off_origin},
    },
    "pointnet2_cuda": {
        "pointnet2_cuda": pointnet2.BUFFER_OPERATORS,
        "extensions.Pointnet2.pointnet2.pointnet2_utils": pointnet2.OPERATORS,
    },
    "knn_cuda": {"knn_cuda": {"KNN": knn.KNN}},
    "emd": {"emd": {}, "extensions.emd.emd_module": {"emdModule": emd.EMD}},
    # Importable only so that the other models of a repository load.
    "expansion_penalty": {"expansion_penalty": {}},
    "gridding": {"gridding": {}},
    "gridding_distance": {"gridding_distance": {}},
    "cubic_feature_sampling": {"cubic_feature_sampling": {}},
}


def install_extensions() -> list[str]:
    """Make the hosts' compiled extensions importable without compiling them. Call it before importing a host.

    An extension that is really installed is left alone, and a second call changes nothing.

    Returns:
        The names of the extensions that are stood in for.
    """
    for finder in sys.meta_path:
        if isinstance(finder, _StandInFinder):
            return list(finder.extensions)
    missing = [name for name in _STAND_INS if not _is_installed(name)]
    sys.meta_path.insert(0, _StandInFinder(missing))
    return missing


def _is_installed(name: str) -> bool:
    if name in sys.modules:
        return True
    spec = importlib.util.find_spec(name)
    # A folder of uncompiled sources is found as a namespace package, which has no origin.
    return spec is not None and spec.origin is not None


class _StandInFinder(MetaPathFinder, Loader):
    """An import hook, since entries in `sys.modules` could not replace a module inside a host's package."""

    def __init__(self, extensions: Sequence[str]) -> None:
        self.extensions = tuple(extensions)
        self.contents = {name: held for each in extensions for name, held in _STAND_INS[each].items()}

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in self.contents:
            return None
        return ModuleSpec(fullname, self, origin="sumi-refiner stand-in")

    def exec_module(self, module: ModuleType) -> None:
        contents = self.contents[module.__name__]
        vars(module).update(contents or {"__getattr__": partial(_placeholder, module.__name__)})


def _placeholder(extension: str, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)  # inspect, pickle and torch probe every loaded module for private names

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"{extension}.{name} was called, but sumi-refiner only makes '{extension}' importable. "
            "Compile and install that extension to use this model."
        )

    return refuse
