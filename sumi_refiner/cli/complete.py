"""`sumi-refiner complete` and `sumi-refiner demo`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from typer import Argument, Option

from sumi_refiner import io, view
from sumi_refiner.cli import options
from sumi_refiner.cli.jobs import Job, default_output, file_job, plan_jobs, quicken_imports, reader
from sumi_refiner.cli.messages import describe, say
from sumi_refiner.cli.progress import Progress
from sumi_refiner.cli.results import Results
from sumi_refiner.geometry.axes import position, upright
from sumi_refiner.io.cloud import CONFIDENCE, NORMALS, OUR_CONFIDENCE

if TYPE_CHECKING:
    from sumi_refiner.pipeline import Generated, Scan

# What a result gains in each format. The others do not name their columns, so those stay as they came.
_ADDED = {
    **dict.fromkeys((".ply", ".pcd", ".npz", ".csv", ".tsv"), ("normals", CONFIDENCE)),
    **dict.fromkeys((".las", ".laz"), (CONFIDENCE,)),
}


def complete(
    source: Annotated[Path, Argument(metavar="IN", help="A scan of one object, or a folder of scans.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The result's file or folder. By default IN-completed.ply."),
    ] = None,
    up: Annotated[
        str | None,
        Option(
            help="What points up: an axis such as z or -y, or a vector such as 0,0.6,0.8. "
            "By default it is found; z for LAS and KITTI."
        ),
    ] = None,
    sensor: Annotated[
        str | None, Option(help="Where the scanner stood, such as 0,0,0. By default the file's viewpoint.")
    ] = None,
    picture: Annotated[
        str | None, Option("--view", help="Draw it: a .png or .html file, or just png or html for a folder.")
    ] = None,
    count: Annotated[
        int | None, Option(min=1, help="How many points to generate. By default enough for what is missing.")
    ] = None,
    sample: Annotated[
        bool, Option("--sample", help="Draw one whole plausible shape. Each --seed gives another.")
    ] = False,
    generated_only: Annotated[
        bool, Option("--generated-only", help="Leave out the measured points.")
    ] = False,
    model: Annotated[
        Path | None, Option(help="A training run or saved model. By default the bundled one.")
    ] = None,
    steps: options.Steps = None,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same result.")] = 0,
    device: options.Device = None,
    columns: options.Columns = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Complete a scan of one object, or every scan in a folder.

    The result is in the scan's own units and position: the measured points, unchanged, then generated ones.
    """
    upright(up or "y")
    position("sensor", sensor or "0,0,0")
    default = default_output(source, "completed", ".ply")
    jobs = plan_jobs(source, output, default, _result_name, picture)
    read, results = reader(columns, (job.source for job in jobs)), Results(overwrite=overwrite)
    single = not source.is_dir()
    progress = Progress(len(jobs), single=single)

    def checked_read(job: Job) -> io.Cloud:
        for path in filter(None, (job.output, job.picture)):
            results.check(path, [job.source])
        return read(job.source)

    # A lone file is read before torch is imported, so that a bad one is refused at once.
    with progress.attempt():
        lone_cloud = checked_read(jobs[0]) if single else None

    quicken_imports()
    from sumi_refiner import pipeline

    def scans() -> Iterator[tuple[Job, "Scan"]]:
        for job in jobs:
            scan = None
            with progress.attempt():
                cloud = lone_cloud or checked_read(job)
                try:
                    scan = pipeline.prepare(cloud, up=up or _known_up(job.source), sensor=sensor, seed=seed)
                except ValueError as error:
                    raise ValueError(f"cannot complete {job.source}: {error}") from error
            if scan is not None:
                yield job, scan

    network = pipeline.load_model(model, device)
    pipeline.check_options(network, count, sample, sensor is not None)
    if network.config["frame"] == "data":
        say(f"note: {model} was trained on posed benchmark shapes, and may misread other scans", error=True)
    for job, scan, generated in pipeline.in_batches(
        scans(), network, count=count, steps=steps, sample=sample
    ):
        with progress.attempt():
            _say_notes(job, scan, generated)
            result = pipeline.completed_cloud(
                scan, generated, adding=_ADDED.get(job.output.suffix.lower(), ())
            )
            result = _generated_part(job, result, len(generated.points)) if generated_only else result
            with results.writing(job.output, [job.source]):
                notes = io.write_cloud(job.output, result)
            if single:
                _say_written(job.output, result)
            if job.picture is not None:
                with results.writing(job.picture, [job.source]):
                    _draw(job.picture, job.source.name, scan, generated)
                if single:
                    say(f"wrote {job.picture}")
            progress.done(job.output, notes)
    progress.finish("completed", "scans", output or default)


def demo(
    output: Annotated[Path, Option("--output", "-o", help="The result's file.")] = Path("sumi-demo.ply"),
    overwrite: options.Overwrite = False,
) -> None:
    """Complete a simulated depth scan of an armchair, and draw it."""
    job = file_job(output.with_name(f"{output.stem}-scan.ply"), output, None)
    results = Results(overwrite=overwrite)
    pictures = [output.with_suffix(suffix) for suffix in view.LIBRARIES]
    for path in (job.source, output, *pictures):
        results.check(path, [])

    from sumi_refiner import pipeline
    from sumi_refiner.data.simulate import demo_scan

    scan = pipeline.prepare(io.Cloud(demo_scan()))
    (generated,) = pipeline.generate([scan], pipeline.load_model())
    result = pipeline.completed_cloud(scan, generated, adding=_ADDED.get(output.suffix.lower(), ()))
    for path, cloud in ((job.source, scan.measured), (output, result)):
        with results.writing(path, []):
            io.write_cloud(path, cloud)
    say(f"wrote {job.source}: the scan, one depth view of an armchair")
    _say_written(output, result)
    for path in pictures:
        try:
            with results.writing(path, []):
                _draw(path, "An armchair", scan, generated)
            say(f"wrote {path}")
        except ModuleNotFoundError as error:
            say(f"no {path.suffix} picture: {describe(error)}")


def _known_up(path: Path) -> str | None:
    """The axis that a format fixes. The others' y is a habit at most."""
    return None if io.default_up(path) == "y" else io.default_up(path)


def _result_name(name: str) -> str:
    """The scan's own name, with .ply added where its format cannot hold the result."""
    return name if Path(name).suffix.lower() in io.WRITE_SUFFIXES else f"{name}.ply"


def _generated_part(job: Job, result: io.Cloud, count: int) -> io.Cloud:
    """The last `count` rows, without the fields that only measured points have values for."""
    if not count:
        raise ValueError(
            f"{job.source} lacks no surface that the model is sure of, so there is nothing to write"
        )
    part = result.select(np.arange(len(result.points)) >= len(result.points) - count)
    ours = (*NORMALS, CONFIDENCE, OUR_CONFIDENCE)
    return replace(part, fields={name: part.fields[name] for name in part.fields if name in ours}, unread=())


def _draw(path: Path, title: str, scan: "Scan", generated: "Generated") -> None:
    cloud, points, confidence = scan.measured, scan.restore(generated.points), generated.confidence
    evidence = cloud.evidence()
    if cloud.generated is not None and (cloud.generated & ~evidence).any():
        points, confidence = np.concatenate([cloud.points[cloud.generated & ~evidence], points]), None
    up = scan.turn_back(generated.up[None])[0]
    view.show(cloud.points[evidence & ~scan.stray], points, path, title=title, up=up, confidence=confidence)


def _say_notes(job: Job, scan: "Scan", generated: "Generated") -> None:
    from sumi_refiner import pipeline

    counts = {
        "left out {:,} non-finite rows": scan.non_finite,
        "left out {:,} rows of zero padding": scan.padding,
        "set aside {:,} stray far points, which do not shape the result": int(scan.stray.sum()),
        "set aside {:,} points that are withheld or were generated before": int(
            (~scan.measured.evidence()).sum()
        ),
    }
    counted = [text.format(number) for text, number in counts.items() if number]
    if notes := [*counted, *pipeline.doubts(scan, generated)]:
        say(f"{job.source}: {'; '.join(notes)}")


def _say_written(output: Path, result: io.Cloud) -> None:
    generated = 0 if result.generated is None else np.count_nonzero(result.generated)
    measured = len(result.points) - generated
    first = f"{measured:,} measured points, then " if measured else ""
    say(f"wrote {output}: {first}{generated:,} generated points")
