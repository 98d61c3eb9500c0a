"""Build models from unmodified checkouts of the hosts, named by environment variables."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from sumi_refiner import ops
from sumi_refiner.adapters import install_extensions

CHECKOUT_VARIABLES = {"AdaPoinTr": "SUMI_POINTR", "SymmCompletion": "SUMI_SYMMCOMPLETION"}
# The repositories own these top-level names, so only one of them can be in `sys.modules` at a time.
_HOST_PACKAGES = {"models", "utils", "tools", "datasets", "extensions", "metrics", "model", "Chamfer3D"}


def _variable(name: str) -> str:
    return CHECKOUT_VARIABLES.get(name, "SUMI_POINTR")  # That repository has six networks.


def find_checkout(name: str) -> Path | None:
    """The checkout that holds the host `name`, if its environment variable is set."""
    folder = os.environ.get(_variable(name))
    return Path(folder).resolve() if folder else None


def build_host(
    name: str, checkout: str | Path | None = None, *, config: str = "PCN_models", **config_overrides: Any
) -> nn.Module:
    """Build the stock model of `cfgs/<config>/<name>.yaml`, with random weights.

    Overrides replace keys of the `model` block, and a dict is merged into the block of its name:
    `build_host("AdaPoinTr", num_query=128, encoder_config={"depth": 1, "block_style_list": ["attn-graph"]})`.
    """
    import yaml
    from easydict import EasyDict

    folder = Path(checkout).resolve() if checkout else find_checkout(name)
    if folder is None:
        raise ValueError(f"Set {_variable(name)} to the checkout that holds {name}.")
    block = yaml.safe_load((folder / "cfgs" / config / f"{name}.yaml").read_text())["model"]
    for key, value in config_overrides.items():
        block[key] = block.get(key, {}) | value if isinstance(value, dict) else value
    return import_models(folder).build_model_from_cfg(EasyDict(block))


def use_our_search() -> None:
    """Give the imported hosts our kNN. They sort whole distance matrices, which takes most of their time."""

    def search(k: int, points: Tensor, queries: Tensor, include_self: bool = True) -> Tensor:
        return ops.knn_indices(queries, points, k)

    for name, module in list(sys.modules.items()):
        for function in ("knn_point", "query_knn"):
            if name.startswith("models.") and hasattr(module, function):
                setattr(module, function, search)


def import_models(checkout: Path) -> ModuleType:
    """Import a checkout's `models` package, displacing the other host's, whose models keep working."""
    _take_host_modules()
    sys.modules.update(_host_modules(checkout))
    return sys.modules["models"]


@contextmanager
def importing_from(*folders: Path) -> Iterator[None]:
    """Inside, a host's packages are those in `folders`. Nothing is written there."""
    install_extensions()
    stand_in_for_timm()
    others, path, wrote_no_bytecode = _take_host_modules(), list(sys.path), sys.dont_write_bytecode
    sys.path[:0], sys.dont_write_bytecode = map(str, folders), True
    try:
        yield
    finally:
        sys.path[:], sys.dont_write_bytecode = path, wrote_no_bytecode
        _take_host_modules()
        sys.modules.update(others)


@functools.cache
def _host_modules(checkout: Path) -> dict[str, ModuleType]:
    with importing_from(checkout):
        importlib.import_module("models")
        return _take_host_modules()


def _take_host_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] in _HOST_PACKAGES]
    return {name: sys.modules.pop(name) for name in names}


def stand_in_for_timm() -> None:
    """Spare the benchmarks timm and torchvision: the two hosts import five names and call only one."""
    if importlib.util.find_spec("timm"):
        return

    class NeedsTimm(nn.Module):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise ImportError("This model needs timm: pip install timm")

    contents: dict[str, dict[str, Any]] = {
        "timm": {},
        "timm.models": {},
        "timm.models.layers": {"trunc_normal_": nn.init.trunc_normal_, "DropPath": NeedsTimm},
        "timm.models.vision_transformer": {"Mlp": NeedsTimm, "Attention": NeedsTimm},
        "timm.scheduler": {"CosineLRScheduler": NeedsTimm},
    }
    for name, held in contents.items():
        sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(sys.modules[name]).update(held)
