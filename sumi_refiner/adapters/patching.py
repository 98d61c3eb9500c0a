"""Turn a host into its patched subclass, and back."""

import contextlib
import functools
import operator
from typing import Any

import torch
from torch import nn

from sumi_refiner._checks import check_choice
from sumi_refiner.refiner import SUMIRefiner
from sumi_refiner.variants import VARIANTS

from .adapointr import AdaPoinTrAdapter
from .host import HostAdapter, HostSizes
from .patched import PatchedHost
from .pointattn import PointAttNAdapter
from .staged import CoarseStageHost, FineStageHost, StagedAdapter
from .symmcompletion import SymmCompletionAdapter

KNOWN_HOSTS: dict[str, Any] = {
    "AdaPoinTr": AdaPoinTrAdapter,
    "SymmCompletion": SymmCompletionAdapter,
    "PointAttN": PointAttNAdapter,
}
STAGES = {kind._sumi_stage: kind for kind in (PatchedHost, FineStageHost, CoarseStageHost)}
# The size of the level that the paper diffuses.
DIFFUSION_POINTS = 2048


def patch(
    model: nn.Module,
    freeze_host: bool = False,
    *,
    adapter: HostAdapter | type[HostAdapter] | None = None,
    variant: str = "universal",
    stage: str = "dense",
    **refiner_options: Any,
) -> PatchedHost:
    """Add SUMI to any completion network, and return it. By default it is better at once.

    `model.fine` becomes a `SUMIRefiner` that refines the host's dense cloud. The host is changed in place,
    and keeps its state-dict names and its `forward` and `get_loss` contracts. One that has a `fine` of its
    own, or is compiled or scripted, is returned in a wrapper, as `.host`. Patch before building the optimiser
    and before wrapping the model in DataParallel or DDP.

    Args:
        model: The host, with or without its trained weights.
        freeze_host: Train only the refiner. The host's weights and BatchNorm statistics stay as they are.
        adapter: Says where the host keeps its clouds and features. Most hosts need none.
        variant: "universal" comes trained. "local" and "paper" change nothing until they are trained.
        stage: "dense" refines the host's result. For the variants that upsample, on AdaPoinTr and
            SymmCompletion, "fine" takes the place of the host's fine stage, as in the paper, and "coarse"
            moves the points that this stage starts from.
        **refiner_options: For `SUMIRefiner`, such as `num_inference_steps`. The feature widths and
            `up_factor` are read from the host, and `group_size` is by default the largest that leaves 2,048
            points to diffuse.
    """
    _check_patchable(model)
    chosen = _known_adapter(model) if adapter is None else adapter() if isinstance(adapter, type) else adapter
    if not isinstance(chosen, HostAdapter):
        raise ValueError(f"adapter must be a HostAdapter, got {type(chosen).__name__}")
    _check_stage(stage, variant, chosen)
    if hasattr(model, "fine") or "forward" in vars(model) or isinstance(model, torch.jit.ScriptModule):
        if type(chosen) is HostAdapter:
            model = Wrapper(model)
        elif hasattr(model, "fine"):
            name = type(model).__name__
            raise ValueError(f"This {name} already has a 'fine', which patch would overwrite: rename it.")
        else:
            raise ValueError("This model's forward is compiled or replaced: patch the model before that.")
    refiner = _new_refiner(chosen.sizes(model), variant, stage, refiner_options)
    for weight in model.parameters():
        if weight.is_floating_point():
            refiner.to(weight)
            break

    patched: Any = model
    chosen.attach(model)
    patched.__class__ = _patched_class(patched.__class__, stage)
    patched.fine, patched._sumi_adapter, patched._frozen_names = refiner.train(model.training), chosen, None
    patched._take_place()
    if freeze_host:
        patched.freeze_host = True
    return patched


def unpatch(model: nn.Module) -> nn.Module:
    """Drop the refiner, in place, and return the stock host with its present weights, unfrozen."""
    if not isinstance(model, PatchedHost):
        raise ValueError(f"This {type(model).__name__} is not patched: pass the model that patch() returned.")
    if model.freeze_host:
        model.freeze_host = False
    model._give_place_back()
    adapter = model._sumi_adapter
    del model.fine, model._frozen_names, model._sumi_adapter
    model.__class__ = model.host_class
    adapter.detach(model)
    return model.host if isinstance(model, Wrapper) else model


def register_models(registry: Any) -> None:
    """Add `AdaPoinTrSUMI` or `SymmCompletionSUMI` to a host's `models.build.MODELS`.

    A yaml file then selects it by `NAME`, and gives the arguments of `patch` in the model's `sumi` block.
    """
    for name in KNOWN_HOSTS:
        if (host_class := registry.get(name)) is not None:
            registry.register_module(f"{name}SUMI", force=True, module=_builder(host_class))


def default_group_size(coarse_points: int, up_factor: int) -> int:
    """The largest divisor of `up_factor` that leaves `DIFFUSION_POINTS` groups, or else 1."""
    largest = min(up_factor, coarse_points * up_factor // DIFFUSION_POINTS)
    return max((size for size in range(1, largest + 1) if up_factor % size == 0), default=1)


class Wrapper(nn.Module):
    """Holds a host that cannot be changed in place."""

    def __init__(self, host: nn.Module) -> None:
        super().__init__()
        self.host = host
        # In torch 2.4, `eval` does not reach the flag of a compiled module itself.
        self.training = getattr(host, "_orig_mod", host).training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.host(*args, **kwargs)


def _check_patchable(model: nn.Module) -> None:
    name = type(model).__name__
    if not isinstance(model, nn.Module):
        raise ValueError(f"patch takes an nn.Module, got {name}. For saved predictions, use refine.")
    if isinstance(model, PatchedHost):
        raise ValueError(f"This {name} is already patched. Call unpatch(model) first to change its options.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise ValueError(f"Patch the model before wrapping it in {name}.")


def _check_stage(stage: str, variant: str, adapter: HostAdapter) -> None:
    check_choice("stage", stage, tuple(STAGES))
    check_choice("variant", variant, tuple(VARIANTS))
    if stage != "dense" and not VARIANTS[variant].UPSAMPLES:
        raise ValueError(
            f'variant={variant!r} refines a finished cloud: for stage={stage!r}, add variant="paper"'
        )
    if stage != "dense" and not isinstance(adapter, StagedAdapter):
        raise ValueError(
            f"stage={stage!r} runs a host's two stages apart, which patch can do only for AdaPoinTr and "
            "SymmCompletion: leave it out, or call a SUMIRefiner in the network's own forward"
        )


def _known_adapter(model: nn.Module) -> HostAdapter:
    for adapter in KNOWN_HOSTS.values():
        with contextlib.suppress(AttributeError):
            operator.attrgetter(*adapter.known_by)(model)
            return adapter()
    return HostAdapter()


def _new_refiner(sizes: HostSizes, variant: str, stage: str, options: dict[str, Any]) -> SUMIRefiner:
    if fixed := sorted(options.keys() & set(HostSizes._fields)):
        raise ValueError(f"The host decides {' and '.join(fixed)}: leave that out of patch's options.")
    widths: dict[str, Any] = {
        name: getattr(sizes, name) for name in ("keypoint_dim", "symmetry_dim", "coarse_dim")
    }
    if VARIANTS[variant].COMES_TRAINED:
        return _bundled_refiner(widths, options)
    if sizes.coarse_points is None or sizes.up_factor is None:
        raise ValueError(
            f"variant={variant!r} upsamples a host's coarse cloud, and patch cannot find this one's: "
            "pass adapter= a HostAdapter whose sizes and read say so"
        )
    up_factor = 1 if stage == "coarse" else sizes.up_factor
    if options.get("group_size") is None:
        options = options | {"group_size": default_group_size(sizes.coarse_points, up_factor)}
    if stage == "dense":
        # The paper has no such stage, and a host's checkpoint cannot say which head it holds.
        options = {"as_published": False} | options
    return SUMIRefiner(up_factor=up_factor, variant=variant, **widths, **options)


def _bundled_refiner(widths: dict[str, Any], options: dict[str, Any]) -> SUMIRefiner:
    """The trained refiner, with layers for the host's features that add nothing until they are trained."""
    if shaping := sorted(name for name in ("width", "group_size") if options.get(name) is not None):
        raise ValueError(
            f'The default refiner comes trained, so it takes no {" or ".join(shaping)}: add variant="local".'
        )
    trained = SUMIRefiner.from_pretrained()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # So that every process builds the same one.
        options = options | {"width": trained.sizes.width}
        refiner = SUMIRefiner(variant=trained.variant, **widths, **options)
    refiner.load_state_dict(refiner.state_dict() | trained.state_dict())
    return refiner


@functools.cache
def _patched_class(host_class: type[nn.Module], stage: str) -> type[PatchedHost]:
    """A subclass: with a `forward` bound on the instance, DataParallel's replicas would call the original."""

    def reduce(self: PatchedHost, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find this class by name, but it can find the one that it is made from.
        return _blank_patched, (host_class, stage), self.__getstate__()

    members = {"host_class": host_class, "__reduce_ex__": reduce, "__module__": __name__}
    if hasattr(host_class, "get_loss"):
        members["get_loss"] = STAGES[stage]._sumi_get_loss
    if issubclass(host_class, nn.Sequential):  # Its `forward` would run `fine` as one more layer.
        members["__iter__"] = lambda self: (
            layer for layer in self._modules.values() if layer is not self.fine
        )
    return type(f"{host_class.__name__}SUMI", (STAGES[stage], host_class), members)


def _blank_patched(host_class: type, stage: str) -> PatchedHost:
    return object.__new__(_patched_class(host_class, stage))


def _builder(host_class: type[nn.Module]) -> type:
    """A factory in the form of a class, as the hosts' registries accept nothing else."""

    def build(cls: type, config: Any, **kwargs: Any) -> PatchedHost:
        return patch(host_class(config, **kwargs), **(config.get("sumi") or {}))

    return type(f"{host_class.__name__}SUMI", (), {"__new__": build})
