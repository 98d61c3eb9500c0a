"""The `train` and `evaluate` commands."""

import inspect
import json
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from sumi_refiner.cli.messages import say
from sumi_refiner.training.settings import PRESETS, Settings

DataArgument = Annotated[
    Path, typer.Argument(metavar="DATA", help="A benchmark's folder, or a folder of shapes or of pairs.")
]


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace `command`'s **settings with an option for each field of Settings, None unless given."""
    signature = inspect.signature(command)
    parameters = list(signature.parameters.values())[:-1]
    for setting in fields(Settings):
        if setting.metadata.get("about"):
            kind: Any = setting.type
            folder = "FOLDER" if setting.name in ("start_from", "predictions") else None
            choices = "|".join(setting.metadata["choices"]) or folder
            option = typer.Option(help=setting.metadata["about"], metavar=choices, show_default=False)
            parameters.append(
                inspect.Parameter(
                    setting.name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=None,
                    annotation=Annotated[kind | None, option],
                )
            )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@_with_settings
def train(
    data: DataArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="RUN", help="A new folder for the run.")],
    preset: Annotated[
        str | None,
        typer.Option(
            help=f"One of {', '.join(PRESETS)}. By default refiner with --predictions, "
            "else the benchmark's, or finetune for own data."
        ),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue RUN with its saved settings.")] = False,
    model_arg: Annotated[
        list[str] | None,
        typer.Option("--model-arg", "-m", metavar="NAME=VALUE", help="An argument of the model; repeatable."),
    ] = None,
    **settings: Any,
) -> None:
    """Train a model, or with --predictions a refiner. RUN is then a --model. Options override the preset."""
    changes = _given(**settings)
    if model_arg:
        changes["model_args"] = dict(map(_model_argument, model_arg))

    from sumi_refiner.training import trainer

    progress = trainer.train(data, output, preset=preset, resume=resume, progress=True, **changes)
    if _leave_process_group():
        if progress.skipped_steps:
            say(
                f"{progress.skipped_steps:,} steps were skipped because their loss or gradient was not finite"
            )
        if progress.best_step == 0:
            say(f"training did not improve on the model that it started from, which {output} now holds")
        else:
            say(f"saved the best model, of step {progress.best_step:,}, in {output}")


def evaluate(
    data: DataArgument,
    model: Annotated[
        Path | None,
        typer.Option(help="A run or model folder, with --refine a refiner's; the bundled one by default."),
    ] = None,
    predictions: Annotated[
        Path | None, typer.Option(help="Score this folder of saved clouds, not a model.")
    ] = None,
    refine: Annotated[
        bool, typer.Option("--refine", help="Score the saved clouds before and after refining them.")
    ] = False,
    split: Annotated[
        str | None, typer.Option(metavar="test|val|all", help="By default test, if there is one.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of the table.")] = False,
    steps: Annotated[int | None, typer.Option(help="Diffusion steps; the model's own by default.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples at a time, in each process.")] = 8,
    workers: Annotated[int, typer.Option(min=0, help="Loader processes.")] = 0,
    limit: Annotated[int | None, typer.Option(min=1, help="Score only this many samples.")] = None,
    scan_points: Annotated[
        int | None, typer.Option(help="Rows of a partial cloud of own data or PCN; 2048.")
    ] = None,
    target_points: Annotated[
        int | None,
        typer.Option(help="Points of a target of own data, 16384; on MVP the density, the model's."),
    ] = None,
    up: Annotated[
        str | None, typer.Option(metavar="AXIS", help="The axis that points up in own data, such as z or -y.")
    ] = None,
    turn: Annotated[
        bool | None, typer.Option(help="Give own shapes a random heading.", show_default=False)
    ] = None,
    views: Annotated[int | None, typer.Option(help="Simulated scans of each own shape; 4.")] = None,
) -> None:
    """Score a model, or saved predictions, and print the benchmark's table."""
    if refine and predictions is None:
        raise ValueError("--refine needs --predictions, the folder of clouds to refine")
    if predictions is not None and not refine and (model is not None or steps is not None):
        raise ValueError(
            "--predictions scores saved clouds, so without --refine it takes no --model or --steps"
        )
    options = _given(split=split, limit=limit, up=up, turn=turn, views=views, num_inference_steps=steps)
    options |= _given(scan_points=scan_points, target_points=target_points)
    options |= {"batch_size": batch_size, "workers": workers, "progress": True}

    from sumi_refiner import SUMICompletion, SUMIRefiner, training
    from sumi_refiner.training.learner import start_accelerator
    from sumi_refiner.training.plan import load_model

    device = start_accelerator().device
    scores: Any
    if predictions is None:
        scores = training.evaluate(load_model(SUMICompletion, model).to(device), data, **options)
    elif refine:
        refiner = load_model(SUMIRefiner, model).to(device)
        scores = training.evaluate_refinement(predictions, data, refiner, **options)
    else:
        scores = training.evaluate_predictions(predictions, data, **options)
    if _leave_process_group():
        typer.echo(json.dumps(scores.to_dict(), indent=2) if as_json else scores)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _model_argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--model-arg takes NAME=VALUE, such as width=128; got {text!r}")
    try:
        return name.replace("-", "_"), json.loads(value)
    except json.JSONDecodeError:
        return name.replace("-", "_"), value  # A word, such as variant=paper.


def _leave_process_group() -> bool:
    """Return whether this process is the one that prints."""
    from accelerate import PartialState

    state = PartialState()
    state.destroy_process_group()
    return state.is_main_process
