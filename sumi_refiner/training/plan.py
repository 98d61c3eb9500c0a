"""From what a user asked for to the settings, data and model of a new or resumed run."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from sumi_refiner.data.layouts import open_data
from sumi_refiner.data.splits import Data, stable_hash
from sumi_refiner.model import SUMICompletion
from sumi_refiner.training.run import Record, Run
from sumi_refiner.training.settings import RESUME_MAY_CHANGE, Settings, preset_settings
from sumi_refiner.weights import BUNDLED

_DATA_SETTINGS = ("scan_points", "target_points", "up", "augment", "turn")


def plan_run(
    data: str | os.PathLike[str] | Data, earlier: Record | None, preset: str | None, changes: dict[str, Any]
) -> tuple[Record, Data]:
    """Settle the settings, on top of a preset or of the `earlier` record of the run, and open the data."""
    if changes.get("start_from") not in (None, "bundled"):
        changes = changes | {"start_from": str(Path(changes["start_from"]).absolute())}
    if earlier is not None:
        preset, settings = earlier.preset, _resumed_settings(earlier, preset, changes)
    else:
        protocol = (data if isinstance(data, Data) else open_data(data)).protocol
        preset = preset or protocol.preset
        settings = preset_settings(preset)
        if protocol.is_benchmark:
            settings = replace(settings, target_points=None)
        if changes.get("start_from") is not None:
            settings = replace(settings, model_args={})
        settings = settings.changed(changes)
    if not isinstance(data, Data):
        data = open_data(data, **{name: getattr(settings, name) for name in _DATA_SETTINGS})

    names = "\n".join(label.name for split in (data.train, data.val) for label in split.labels)
    fingerprint = f"{stable_hash(data.protocol.name + names):016x}"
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


def make_model(settings: Settings, data: Data, run: Run) -> SUMICompletion:
    """Build or load the run's model. A checkpoint's weights are put into it later."""
    if run.checkpoint.exists() and run.last.exists():
        return SUMICompletion.from_pretrained(run.last)
    start = None
    if settings.start_from is not None:
        start = SUMICompletion.from_pretrained(
            BUNDLED if settings.start_from == "bundled" else settings.start_from
        )
    arguments = {} if start is None else dict(start.config)
    if not data.protocol.is_benchmark:
        arguments["frame"] = "scan"  # So that the result completes scans in any frame.
    elif start is None:
        arguments["dense_points"] = len(data.val[0][1])

    torch.manual_seed(settings.seed)
    try:
        model = SUMICompletion(**arguments | settings.model_args)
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
    return model


def evaluation_defaults(model: Path, data: Path) -> dict[str, Any]:
    """Return the options that score a run fairly on the very data it was trained on; on other data, none."""
    record = Run(model).record()
    if record is None or Path(record.data) != data.resolve():
        return {}
    undivided = "all" in open_data(data).openers
    return {"up": record.settings.up, "turn": record.settings.turn} | ({"split": "val"} if undivided else {})
