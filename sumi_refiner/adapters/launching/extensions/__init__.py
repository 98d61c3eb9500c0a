"""Stand-ins, built on `sumi_refiner.ops`, for the CUDA extensions that completion repositories import."""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from . import chamfer, emd, expansion, knn, pointnet2

# For each extension: the modules that stand in for it, and what they hold.
# Where a host's Python wrapper is tied to CUDA, the wrapper is replaced too. Repositories copy the same
# wrappers into folders of their own, so "*.name" is that module in any package, or in none.
_STAND_INS: dict[str, dict[str, Mapping[str, Any]]] = {
    "chamfer": {"chamfer": {"forward": chamfer.forward, "backward": chamfer.backward}},
    "chamfer_3D": {
        "chamfer_3D": {"forward": chamfer.forward_into, "backward": chamfer.backward_into},
        "*.dist_chamfer_3D": chamfer.WRAPPER,
    },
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
    "emd": {"emd": {}, "*.emd_module": {"emdModule": emd.EMD}},
    "expansion_penalty": {
        "expansion_penalty": {"forward": expansion.forward_into, "backward": expansion.backward_into},
        "*.expansion_penalty_module": {"expansionPenaltyModule": expansion.ExpansionPenalty},
    },
    "mm3d_pn2": {"*.mm3d_pn2": pointnet2.MM3D_OPERATORS},
    # Importable only so that the other models of a repository load.
    "gridding": {"gridding": {}},
    "gridding_distance": {"gridding_distance": {}},
    "cubic_feature_sampling": {"cubic_feature_sampling": {}},
}
# Gone from torchvision, but the ResNet that SVDFormer carries imports it.
_REMOVED_MODULES = {
    "torchvision.models.utils": {"load_state_dict_from_url": torch.hub.load_state_dict_from_url}
}
# This one is compiled inside a checkout, so whether it is there shows only when the host imports it.
_BUILT_IN_PLACE = "mm3d_pn2"


def install_extensions() -> list[str]:
    """Make the hosts' compiled extensions importable without compiling them. Call it before importing a host.

    An extension that is really installed is left alone, and a second call changes nothing.

    Returns:
        The names of the extensions that are stood in for.
    """
    for finder in sys.meta_path:
        if isinstance(finder, _StandInFinder):
            return list(finder.extensions)
    missing = [name for name in _STAND_INS if name == _BUILT_IN_PLACE or not _is_installed(name)]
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
        self.contents |= _REMOVED_MODULES

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._held(fullname) is None or _is_compiled_package(PathFinder.find_spec(fullname, path)):
            return None
        return ModuleSpec(fullname, self, origin="sumi-refiner stand-in")

    def exec_module(self, module: ModuleType) -> None:
        contents = self._held(module.__name__)
        vars(module).update(contents or {})
        if not contents or module.__name__.endswith(_BUILT_IN_PLACE):  # It has more than hosts call.
            vars(module)["__getattr__"] = partial(_placeholder, module.__name__)

    def _held(self, fullname: str) -> Mapping[str, Any] | None:
        return self.contents.get(fullname, self.contents.get(f"*.{fullname.rpartition('.')[2]}"))


def _is_compiled_package(spec: ModuleSpec | None) -> bool:
    """Whether `spec` is `mm3d_pn2` after its build, which leaves a library beside each operator."""
    if spec is None or not spec.name.endswith(_BUILT_IN_PLACE):
        return False
    folders = spec.submodule_search_locations or []
    return any(any(Path(folder).glob(f"ops/*/*{EXTENSION_SUFFIXES[-1]}")) for folder in folders)


def _placeholder(extension: str, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)  # inspect, pickle and torch probe every loaded module for private names

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"{extension}.{name} was called, but sumi-refiner has no stand-in for it. "
            "Compile and install that extension to use this model."
        )

    return refuse
