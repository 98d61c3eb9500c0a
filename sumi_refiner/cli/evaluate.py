"""The `evaluate` and `figure` commands."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from sumi_refiner import view
from sumi_refiner.cli.jobs import check_outside, quicken_imports
from sumi_refiner.cli.messages import say
from sumi_refiner.cli.options import Overwrite
from sumi_refiner.cli.results import Results
from sumi_refiner.cli.train import DataArgument, given, leave_process_group

Models = Annotated[
    list[str] | None,
    Option(
        "--model",
        metavar="[NAME=]FOLDER",
        help="A run or model, with --refine a refiner; repeatable. By default bundled, the bundled one.",
    ),
]
Predictions = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]FOLDER", help="A folder of saved clouds, in place of a model; repeatable."),
]
Refine = Annotated[bool, Option("--refine", help="Take the saved clouds before and after refining them.")]
Split = Annotated[str | None, Option(metavar="test|val|all", help="By default test, if there is one.")]
Up = Annotated[
    str | None, Option(metavar="AXIS", help="The axis that points up in own data, such as z or -y.")
]
Turn = Annotated[bool | None, Option(help="Give own shapes a random heading.", show_default=False)]


def evaluate(
    data: DataArgument,
    models: Models = None,
    predictions: Predictions = None,
    refine: Refine = False,
    metrics: Annotated[
        str | None,
        Option(
            metavar="NAMES",
            help="all, or some of cd_l1,cd_l2,f_score,dcd,emd; by default the first three. "
            "On KITTI, of fidelity,mmd,consistency.",
        ),
    ] = None,
    outputs: Annotated[
        list[Path] | None,
        Option("--output", "-o", help="Also write a .tex, .md, .csv or .json file; repeatable."),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of the table.")] = False,
    split: Split = None,
    cars: Annotated[Path | None, Option(metavar="PCN", help="The folder of PCN, for KITTI's MMD.")] = None,
    steps: Annotated[int | None, Option(help="Diffusion steps; the model's own by default.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Samples at a time, in each process.")] = 8,
    workers: Annotated[int, Option(min=0, help="Loader processes.")] = 0,
    limit: Annotated[int | None, Option(min=1, help="Score only this many samples.")] = None,
    scan_points: Annotated[
        int | None, Option(help="Rows of a partial cloud, except on ShapeNet-55/34 and MVP; 2048.")
    ] = None,
    target_points: Annotated[
        int | None, Option(help="Points of a target of own data, 16384; on MVP the density, the model's.")
    ] = None,
    up: Up = None,
    turn: Turn = None,
    views: Annotated[int | None, Option(help="Simulated scans of each own shape; 4.")] = None,
) -> None:
    """Score models or saved predictions, and print the benchmark's table or the methods side by side."""
    if predictions and not refine and steps is not None:
        raise ValueError("--predictions are saved clouds, so without --refine they take no --steps")
    asked = _Asked(models, predictions, refine)
    inputs, outputs = [data, *asked.folders], outputs or []
    results = _checked_outputs(outputs, inputs, overwrite)
    options = given(split=split, limit=limit, up=up, turn=turn, views=views, num_inference_steps=steps)
    options |= given(scan_points=scan_points, target_points=target_points, metrics=metrics, cars=cars)

    quicken_imports()
    from sumi_refiner.evaluation.calls import compare
    from sumi_refiner.evaluation.comparison import Comparison
    from sumi_refiner.evaluation.table import writer
    from sumi_refiner.training.learner import start_accelerator

    for output in outputs:
        writer(output)  # It refuses an unknown suffix, before the work.
    device = start_accelerator().device
    methods, refiners = asked.loaded(lambda model: model.to(device))
    table = compare(
        methods, data, refine=refiners, batch_size=batch_size, workers=workers, progress=True, **options
    )
    if not leave_process_group():
        return
    scores = list(table.methods.values())
    shown: Any = table
    if (
        len(methods) == 1 and len(scores) <= 2
    ):  # One method has room for its categories and metrics in one grid.
        shown = Comparison(*scores) if refine else scores[0]
    typer.echo(json.dumps(shown.to_dict(), indent=2) if as_json else shown)
    for output in outputs:
        with results.writing(output, inputs):
            table.save(output)
        say(f"wrote {output}", error=True)  # Apart from the table, which may be piped.


def figure(
    data: DataArgument,
    output: Annotated[Path, Option("--output", "-o", help="The .png or .pdf file.")],
    models: Models = None,
    predictions: Predictions = None,
    refine: Refine = False,
    samples: Annotated[
        list[str] | None,
        Option("--sample", metavar="NAME", help="A row's sample or shape; repeatable. By default six."),
    ] = None,
    azimuth: Annotated[float, Option(help="The camera's degrees round the up axis.")] = view.AZIMUTH,
    elevation: Annotated[float, Option(help="The camera's degrees above the horizon.")] = view.ELEVATION,
    overwrite: Overwrite = False,
    split: Split = None,
    up: Up = None,
    turn: Turn = None,
) -> None:
    """Draw a row for each shape, and a column for the scan, each method and the truth, under one camera."""
    asked = _Asked(models, predictions, refine)
    inputs = [data, *asked.folders]
    view.check_grid_path(output)
    results = _checked_outputs([output], inputs, overwrite)

    from sumi_refiner.evaluation.figure import draw
    from sumi_refiner.pipeline.devices import to_device

    methods, refiners = asked.loaded(lambda model: to_device(model, None))
    options = given(samples=samples, azimuth=azimuth, elevation=elevation, split=split, up=up, turn=turn)
    with results.writing(output, inputs):
        draw(methods, data, output, refine=refiners, **options)
    say(f"wrote {output}")


class _Asked:
    """The folders of --model and of --predictions by name. None stands for the bundled model."""

    def __init__(self, models: list[str] | None, predictions: list[str] | None, refine: bool) -> None:
        if refine and not predictions:
            raise ValueError("--refine needs --predictions, the folder of clouds to refine")
        if predictions and models and not refine:
            raise ValueError("--predictions are saved clouds, so without --refine they take no --model")
        self._predictions = _by_name(predictions or [])
        named = _by_name(models or ([] if predictions and not refine else ["SUMI=bundled"]))
        self._models = {
            name: None if folder == Path("bundled") and not folder.exists() else folder
            for name, folder in named.items()
        }
        self.folders = [*self._predictions.values(), *filter(None, self._models.values())]

    def loaded(self, place: Callable[[Any], Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the methods and the refiners. `place` moves a model to its device."""
        from sumi_refiner import SUMICompletion, SUMIRefiner
        from sumi_refiner.training.plan import load_model

        kind = SUMIRefiner if self._predictions else SUMICompletion
        models = {name: place(load_model(kind, folder)) for name, folder in self._models.items()}
        return (self._predictions, models) if self._predictions else (models, {})


def _by_name(arguments: Sequence[str]) -> dict[str, Path]:
    """Read each [NAME=]FOLDER. By default the name is the folder's own, or its path if two are alike."""
    entries = []
    for text in arguments:
        name, equals, folder = text.partition("=")
        named = (
            name and equals and folder and not Path(text).exists()
        )  # A sweep's folder may be called lr=0.1.
        entries.append((name, Path(folder).expanduser()) if named else ("", Path(text)))
    short = [name or folder.absolute().name for name, folder in entries]
    names = [
        own if name or short.count(own) == 1 else folder.as_posix()
        for own, (name, folder) in zip(short, entries, strict=True)
    ]
    if len(set(names)) < len(names):
        raise ValueError(f"two methods have one name: {', '.join(names)}; give each as NAME=FOLDER")
    return {name: folder for name, (_, folder) in zip(names, entries, strict=True)}


def _checked_outputs(outputs: Sequence[Path], inputs: Sequence[Path], overwrite: bool) -> Results:
    results = Results(overwrite=overwrite)
    for output in outputs:
        for folder in inputs:
            check_outside(output, folder)
        results.check(output, inputs)
    return results
