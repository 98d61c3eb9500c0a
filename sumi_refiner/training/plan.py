"""From what a user asked for to the settings, data and model of a new or resumed run."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from sumi_refiner.data.layouts import open_data
from sumi_refiner.data.predictions import with_predictions
from sumi_refiner.data.splits import Data
from sumi_refiner.model import SUMICompletion
from sumi_refiner.refiner import SUMIRefiner
from sumi_refiner.training.run import Record, Run
from sumi_refiner.training.settings import RESUME_MAY_CHANGE, Settings, preset_settings
from sumi_refiner.weights import BUNDLED

_DATA_SETTINGS = ("scan_points", "target_points", "up", "augment", "turn")


def plan_run(
    data: str | os.PathLike[str] | Data, earlier: Record | None, preset: str | None, changes: dict[str, Any]
) -> tuple[Record, Data]:
    """Settle the settings, on top of a preset or of the `earlier` record of the run, and open the data."""
    changes = changes | {
        name: str(Path(changes[name]).absolute())
        for name in ("start_from", "predictions")
        if changes.get(name) is not None and (name, changes[name]) != ("start_from", "bundled")
    }
    recognised = data if isinstance(data, Data) else open_data(data)
    if earlier is not None:
        preset, settings = earlier.preset, _resumed_settings(earlier, preset, changes)
    else:
        refines = changes.get("predictions") is not None
        preset = preset or ("refiner" if refines else recognised.protocol.preset)
        settings = preset_settings(preset)
        if recognised.protocol.is_benchmark:
            settings = replace(settings, target_points=None)
        if refines or changes.get("start_from") is not None:
            settings = replace(settings, model_args={})
        settings = settings.changed(changes)

    given = {name: changes[name] for name in _DATA_SETTINGS if changes.get(name) is not None}
    if isinstance(data, Data):
        if refused := [name for name in given if given[name] != data.options.get(name)]:
            raise ValueError(f"{', '.join(refused)} cannot be applied to data that is already open")
    else:
        followed = {name: getattr(settings, name) for name in _DATA_SETTINGS if name in recognised.options}
        data = open_data(data, **followed | given)
    if settings.predictions is not None:
        if varied := [name for name in given if name == "scan_points" or given[name] is True]:
            raise ValueError(
                f"{', '.join(varied)} cannot apply: a prediction belongs to its scan as it is stored"
            )
        data = with_predictions(data, settings.predictions)

    fingerprint = data.fingerprint()
    if earlier is not None and fingerprint != earlier.fingerprint:
        raise ValueError(
            f"{data.path} does not hold the samples that the run began with, at {earlier.data}; "
            "to go on with other data, start a new run with --start-from"
        )
    return Record(preset, str(data.path.resolve()), fingerprint, settings), data


def _resumed_settings(earlier: Record, preset: str | None, changes: dict[str, Any]) -> Settings:
    settings = earlier.settings.changed(changes)
    before = asdict(earlier.settings) | {"preset": earlier.preset}
    for name, value in (asdict(settings) | {"preset": preset or earlier.preset}).items():
        if name not in RESUME_MAY_CHANGE and value != before[name]:
            raise ValueError(
                f"the run has {name}={before[name]}, and cannot resume with {value}; "
                f"only these can change: {', '.join(RESUME_MAY_CHANGE)}"
            )
    return settings


def make_model(settings: Settings, data: Data, run: Run) -> SUMICompletion | SUMIRefiner:
    """Build or load the run's model. A checkpoint's weights are put into it later."""
    kind: Any = SUMIRefiner if data.val.has_predictions else SUMICompletion
    if run.checkpoint.exists() and (run.last / "config.json").exists():
        return load_model(kind, run.last)
    start = None
    if settings.start_from is not None:
        start = load_model(kind, None if settings.start_from == "bundled" else settings.start_from)
    arguments = {} if start is None else dict(start.config)
    if kind is SUMIRefiner:
        arguments.setdefault("variant", "universal")
    elif not data.protocol.is_benchmark:
        arguments["frame"] = "scan"  # So that the result completes scans in any frame.
    elif start is None:
        arguments["dense_points"] = len(data.val[0][1])

    torch.manual_seed(settings.seed)
    if start is not None and arguments | settings.model_args == start.config:
        return start
    try:
        model = kind(**arguments | settings.model_args)
    except TypeError as error:
        raise ValueError(f"cannot build the model with {settings.model_args}: {error}") from error
    if start is not None:
        try:
            model.load_state_dict(start.state_dict())
        except RuntimeError as error:
            raise ValueError(
                f"the weights to start from ({settings.start_from}) do not fit {settings.model_args}; "
                "to train a new model, use --preset scratch"
            ) from error
        model.source_folder = start.source_folder
    return model


def load_model(kind: Any, folder: str | os.PathLike[str] | None) -> Any:
    """Load a `SUMICompletion` or a `SUMIRefiner` from `folder`, or without one the bundled model."""
    if folder is None:
        return kind.from_pretrained(BUNDLED) if kind is SUMICompletion else kind.from_pretrained()
    return kind.from_pretrained(Path(folder))
