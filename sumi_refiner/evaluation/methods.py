"""What a table or a figure compares: models, folders of predictions, and those folders after a refiner."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sumi_refiner.adapters.results import find_dense, is_cloud
from sumi_refiner.data.batches import Batch
from sumi_refiner.data.layouts import open_data
from sumi_refiner.data.mvp import mvp_densities
from sumi_refiner.data.predictions import Predicted
from sumi_refiner.data.splits import Split
from sumi_refiner.evaluation.provenance import provenance_of
from sumi_refiner.evaluation.selection import Selection, Source, select
from sumi_refiner.refiner import SUMIRefiner

Model = Callable[..., Any]
# By name: a model, or a folder of saved predictions.
Contenders = Mapping[str, Model | str | os.PathLike[str]]
# True for the bundled refiner, or refiners by name.
Refiners = bool | Mapping[str, nn.Module]


class Method(NamedTuple):
    """Samples, and the `model` that is run on them unless their saved predictions are taken as they are.

    Attributes:
        base: the name of the method whose predictions `model` refines.
        reads_scans: whether the data's scans have any part in the comparison.
    """

    selection: Selection
    model: Model | None = None
    base: str | None = None
    reads_scans: bool = True

    @property
    def network(self) -> nn.Module:
        return self.model if isinstance(self.model, nn.Module) else nn.Module()

    @property
    def device(self) -> torch.device:
        return next((weight.device for weight in self.network.parameters()), torch.device("cpu"))

    def predict(self, batch: Batch, steps: int | None = None) -> Tensor:
        """Return the (B, M, 3) clouds for a batch on `device`."""
        if self.model is None:
            assert batch.prediction is not None
            return batch.prediction
        return final_clouds(self.model, batch, **({} if steps is None else {"num_inference_steps": steps}))


def open_methods(
    contenders: Contenders,
    refine: Refiners,
    data: Source,
    split: str | None,
    limit: int | None,
    options: dict[str, Any],
) -> dict[str, Method]:
    """Give every method the same samples: those that none of the models or refiners was trained on."""
    if not isinstance(contenders, Mapping) or not contenders:
        raise ValueError("methods must map at least one name to a model or to a folder of predictions")
    models = {name: each for name, each in contenders.items() if callable(each)}
    if refine and models:
        raise ValueError(f"only saved predictions can be refined, and {next(iter(models))} is a model")
    refiners = {"SUMI": SUMIRefiner.from_pretrained()} if refine is True else refine or {}
    learners = [*models.values(), *refiners.values()]
    together = nn.ModuleList(each for each in learners if isinstance(each, nn.Module)) if learners else None

    if models and isinstance(data, str | os.PathLike):
        density = model_config(learners[0]).get("dense_points")
        options = ({"target_points": density} if density in mvp_densities(Path(data)) else {}) | options
    choose = select if len(models) == len(contenders) else _select_stored
    shared = choose(data, split, options, limit, together)

    def selection_for(model: object, samples: Split) -> Selection:
        # Another model's record says nothing of this one's training.
        unknown = len(learners) > 1 and not provenance_of(model, None)
        return shared._replace(
            split=samples, training_shapes="not recorded" if unknown else shared.training_shapes
        )

    methods: list[tuple[str, Method]] = []
    protocol = shared.split.protocol
    for name, each in contenders.items():
        if isinstance(each, SUMIRefiner) and not shared.split.has_predictions:
            raise ValueError(
                "a refiner alone completes no scan: use evaluate_refinement, or --predictions --refine"
            )
        if callable(each):
            methods.append((name, Method(selection_for(each, shared.split), each)))
        elif refiners:
            samples = Predicted(shared.split.stored_scans(), Path(each))
            methods.append((name, Method(shared._replace(split=samples))))
            methods += [
                (f"{name} + {title}", Method(selection_for(refiner, samples), refiner, base=name))
                for title, refiner in refiners.items()
            ]
        else:
            # The hosts' code counts padding for the F-score, and a benchmark's figures must be theirs.
            samples = Predicted(shared.split, Path(each), keep_padding=protocol.is_benchmark)
            methods.append(
                (name, Method(shared._replace(split=samples), reads_scans=not protocol.has_targets))
            )
    if len(dict(methods)) < len(methods):
        raise ValueError(f"two methods have one name: {', '.join(name for name, _ in methods)}")
    return dict(methods)


def final_clouds(model: Model, batch: Batch, **options: Any) -> Tensor:
    """Return the (B, M, 3) result of a network on the scans, or of a refiner on their predictions."""
    if batch.prediction is None:
        output = model(batch.partial, **options)
    else:
        output = model(batch.prediction, partial=batch.partial, **options)
    dense = output[-1] if isinstance(output, list | tuple) else output
    if not isinstance(output, Tensor) and not is_cloud(dense):
        dense = find_dense(output, batch.partial)[1]
    if dense.ndim != 3 or dense.shape[::2] != (len(batch.partial), 3):
        raise ValueError(
            f"the model must return ({len(batch.partial)}, M, 3) clouds, got {tuple(dense.shape)}"
        )
    return dense


def model_config(model: object) -> dict[str, Any]:
    config = getattr(model, "config", None)
    return config if isinstance(config, dict) else {}


def _select_stored(
    data: Source, split: str | None, options: dict[str, Any], limit: int | None, model: object
) -> Selection:
    if options.get("scan_points") is not None:
        raise ValueError("scan_points does not apply to saved predictions, whose scans are already chosen")
    if isinstance(data, str | os.PathLike) and "views" in open_data(data).options:
        options = {"turn": False, "views": 1} | options
    if isinstance(data, Split):
        split = split or data.name  # So that a training split is refused.
    return select(data, split, options, limit, model)
