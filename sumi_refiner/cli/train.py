"""The `train` command."""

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
    changes = given(**settings)
    if model_arg:
        changes["model_args"] = dict(map(_model_argument, model_arg))

    from sumi_refiner.training import trainer

    progress = trainer.train(data, output, preset=preset, resume=resume, progress=True, **changes)
    if leave_process_group():
        if progress.skipped_steps:
            say(
                f"{progress.skipped_steps:,} steps were skipped because their loss or gradient was not finite"
            )
        if progress.best_step == 0:
            say(f"training did not improve on the model that it started from, which {output} now holds")
        else:
            say(f"saved the best model, of step {progress.best_step:,}, in {output}")


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _model_argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--model-arg takes NAME=VALUE, such as width=128; got {text!r}")
    try:
        return name.replace("-", "_"), json.loads(value)
    except json.JSONDecodeError:
        return name.replace("-", "_"), value  # A word, such as variant=paper.


def leave_process_group() -> bool:
    """Return whether this process is the one that prints."""
    from accelerate import PartialState

    state = PartialState()
    state.destroy_process_group()
    return state.is_main_process
