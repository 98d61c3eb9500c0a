"""Turn a host into its patched subclass, and back."""

import functools
from typing import Any

from torch import Tensor, nn

from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.refiner import SUMIRefiner

from .adapointr import AdaPoinTrAdapter
from .host import PatchedHost
from .symmcompletion import SymmCompletionAdapter

ADAPTERS: dict[str, type[PatchedHost]] = {
    "AdaPoinTr": AdaPoinTrAdapter,
    "SymmCompletion": SymmCompletionAdapter,
}
# The size of the level that the paper diffuses.
DIFFUSION_POINTS = 2048


def patch(model: nn.Module, freeze_host: bool = False, **refiner_options: Any) -> PatchedHost:
    """Add SUMI to an AdaPoinTr or a SymmCompletion, in place, and return it.

    `model.fine` becomes a `SUMIRefiner` that refines the host's dense cloud, and changes nothing until it is
    trained. The host keeps its state-dict names and its `forward` and `get_loss` contracts. Patch before
    building the optimiser and before wrapping the model in DataParallel or DDP.

    Args:
        model: The host, with or without its trained weights.
        freeze_host: Train only the refiner. The host's weights and BatchNorm statistics stay as they are.
        **refiner_options: For `SUMIRefiner`, such as `variant="paper"` or `num_inference_steps`. The feature
            widths and `up_factor` are read from the host, and `group_size` is by default the largest that
            leaves 2,048 points to diffuse.
    """
    adapter: Any = _adapter_for(model)
    coarse_points, up_factor, keypoint_dim, symmetry_dim = adapter.read_sizes(model)
    if fixed := sorted(refiner_options.keys() & {"up_factor", "keypoint_dim", "symmetry_dim", "coarse_dim"}):
        raise ValueError(f"The host decides {' and '.join(fixed)}: leave that out of patch's options.")
    if refiner_options.get("group_size") is None:
        refiner_options["group_size"] = default_group_size(coarse_points, up_factor)
    refiner = SUMIRefiner(keypoint_dim, symmetry_dim, up_factor, coarse_dim=symmetry_dim, **refiner_options)

    patched: Any = model
    patched.__class__ = _patched_class(adapter, patched.__class__)
    patched.fine = refiner.to(next(model.parameters())).train(model.training)
    if type(patched.loss_func).__name__ == "ChamferDistanceL1":
        patched.loss_func = GuardedChamferL1(patched.loss_func)
    # SymmCompletion keeps its last result, graph and all, which makes it impossible to copy.
    vars(patched).pop("pred_dense_point", None)
    patched._frozen_names = None
    if freeze_host:
        patched.freeze_host = True
    return patched


def unpatch(model: nn.Module) -> nn.Module:
    """Drop the refiner, in place, and return the stock host with its present weights, unfrozen."""
    if not isinstance(model, PatchedHost):
        raise ValueError(f"This {type(model).__name__} is not patched: pass the model that patch() returned.")
    if model.freeze_host:
        model.freeze_host = False
    if isinstance(model.loss_func, GuardedChamferL1):
        model.loss_func = model.loss_func.original
    del model.fine, model._frozen_names
    model.__class__ = model.host_class
    return model


def register_models(registry: Any) -> None:
    """Add `AdaPoinTrSUMI` or `SymmCompletionSUMI` to a host's `models.build.MODELS`.

    A yaml file then selects it by `NAME`, and gives the arguments of `patch` in the model's `sumi` block.
    """
    for name in ADAPTERS:
        if (host_class := registry.get(name)) is not None:
            registry.register_module(f"{name}SUMI", force=True, module=_builder(host_class))


def default_group_size(coarse_points: int, up_factor: int) -> int:
    """The largest divisor of `up_factor` that leaves `DIFFUSION_POINTS` groups, or else 1."""
    largest = min(up_factor, coarse_points * up_factor // DIFFUSION_POINTS)
    return max((size for size in range(1, largest + 1) if up_factor % size == 0), default=1)


class GuardedChamferL1(nn.Module):
    """The hosts' CD-L1, whose own square root has a NaN gradient where a point lies on the target."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return chamfer_l1(prediction, target).mean()


def _adapter_for(model: nn.Module) -> type[PatchedHost]:
    name = type(model).__name__
    if isinstance(model, PatchedHost):
        raise ValueError(f"This {name} is already patched. Call unpatch(model) first to change its options.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise ValueError(f"Patch the model before wrapping it in {name}.")
    for adapter in ADAPTERS.values():
        if all(hasattr(model, attribute) for attribute in (*adapter.host_attributes, "loss_func")):
            if hasattr(model, "fine"):
                raise ValueError(f"This {name} already has a 'fine', which patch would overwrite: rename it.")
            return adapter
    raise ValueError(
        f"patch knows {' and '.join(ADAPTERS)}, not {name}. For any other network, set "
        "model.fine = SUMIRefiner(...) and call it in forward, as docs/hosts.md shows."
    )


@functools.cache
def _patched_class(adapter: type[PatchedHost], host_class: type[nn.Module]) -> type[PatchedHost]:
    """A subclass: with a `forward` bound on the instance, DataParallel's replicas would call the original."""

    def reduce(self: PatchedHost, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find this class by name, but it can find the two that it is made of.
        return _blank_patched, (adapter, host_class), self.__getstate__()

    members = {"host_class": host_class, "__reduce_ex__": reduce, "__module__": __name__}
    return type(f"{host_class.__name__}SUMI", (adapter, host_class), members)


def _blank_patched(adapter: type, host_class: type) -> PatchedHost:
    return object.__new__(_patched_class(adapter, host_class))


def _builder(host_class: type[nn.Module]) -> type:
    """A factory in the form of a class, as the hosts' registries accept nothing else."""

    def build(cls: type, config: Any, **kwargs: Any) -> PatchedHost:
        return patch(host_class(config, **kwargs), **(config.get("sumi") or {}))

    return type(f"{host_class.__name__}SUMI", (), {"__new__": build})
