"""`sumi-refiner complete` and `sumi-refiner demo`."""

import gc
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from typer import Argument, Option

from sumi_refiner import io, view
from sumi_refiner.cli import options
from sumi_refiner.cli.jobs import Job, default_output, file_job, plan_jobs, reader
from sumi_refiner.cli.messages import describe, say
from sumi_refiner.cli.progress import Progress
from sumi_refiner.cli.results import Results
from sumi_refiner.geometry.axes import upright

if TYPE_CHECKING:
    from sumi_refiner.pipeline import Scan

_GPU_BATCH = 32
_CPU_BATCH = 1  # more are no faster there, and a lone scan's result is the same to the last bit in any folder
_BATCH_POINTS = 2_000_000  # a batch's measured points wait in memory until it is written
_SPARSE = 100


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
            "By default y; z for LAS and KITTI."
        ),
    ] = None,
    picture: Annotated[
        str | None, Option("--view", help="Draw it: a .png or .html file, or just png or html for a folder.")
    ] = None,
    count: Annotated[
        int | None, Option(min=1, help="How many points to generate. By default the model's.")
    ] = None,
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

    gc.set_threshold(200_000)  # imports leave little garbage, and looking for it slows them down
    from sumi_refiner import pipeline

    def prepare(job: Job) -> "Scan":
        cloud = lone_cloud or checked_read(job)
        try:
            return pipeline.prepare(cloud, up=up or io.default_up(job.source), seed=seed)
        except ValueError as error:
            raise ValueError(f"cannot complete {job.source}: {error}") from error

    network = pipeline.load_model(model, device)
    if network.config["frame"] == "data":
        say(f"note: {model} was trained on posed benchmark shapes, and may misread other scans", error=True)
    size = _CPU_BATCH if next(network.parameters()).is_cpu else _GPU_BATCH
    for batch in _batches(jobs, prepare, progress, size):
        completions = pipeline.generate([scan for _, scan in batch], network, count=count, steps=steps)
        for (job, scan), generated in zip(batch, completions, strict=True):
            with progress.attempt():
                result = (_bare(scan.measured) if generated_only else scan.measured).with_generated(generated)
                with results.writing(job.output, [job.source]):
                    notes = io.write_cloud(job.output, result)
                _say_set_aside(job, scan)
                if single:
                    _say_written(job.output, result)
                if job.picture is not None:
                    with results.writing(job.picture, [job.source]):
                        _draw(job.picture, job.source.name, scan, generated, up or io.default_up(job.source))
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
    result = scan.measured.with_generated(generated)
    for path, cloud in ((job.source, scan.measured), (output, result)):
        with results.writing(path, []):
            io.write_cloud(path, cloud)
    say(f"wrote {job.source}: the scan, one depth view of an armchair")
    _say_written(output, result)
    for path in pictures:
        try:
            with results.writing(path, []):
                view.show(scan.measured.points, generated, path, title="An armchair")
            say(f"wrote {path}")
        except ModuleNotFoundError as error:
            say(f"no {path.suffix} picture: {describe(error)}")


def _result_name(name: str) -> str:
    """The scan's own name, with .ply added where its format cannot hold the result."""
    return name if Path(name).suffix.lower() in io.WRITE_SUFFIXES else f"{name}.ply"


def _batches(
    jobs: Iterable[Job], prepare: Callable[[Job], "Scan"], progress: Progress, size: int
) -> Iterator[list[tuple[Job, "Scan"]]]:
    batch: list[tuple[Job, Scan]] = []
    for job in jobs:
        with progress.attempt():
            batch.append((job, prepare(job)))
        if len(batch) == size or sum(len(scan.measured.points) for _, scan in batch) > _BATCH_POINTS:
            yield batch
            batch = []
    if batch:
        yield batch


def _bare(cloud: io.Cloud) -> io.Cloud:
    """No points, and only what belongs to the cloud's file as a whole."""
    return io.Cloud(
        cloud.points[:0], las_header=cloud.las_header, viewpoint=cloud.viewpoint, layout=cloud.layout
    )


def _draw(path: Path, title: str, scan: "Scan", generated: np.ndarray, up: str) -> None:
    cloud = scan.measured
    evidence = cloud.evidence()
    if cloud.generated is not None:
        generated = np.concatenate([cloud.points[cloud.generated & ~evidence], generated])
    view.show(cloud.points[evidence & ~scan.stray], generated, path, title=title, up=up)


def _say_set_aside(job: Job, scan: "Scan") -> None:
    counts = {
        "left out {:,} non-finite rows": scan.non_finite,
        "left out {:,} rows of zero padding": scan.padding,
        "set aside {:,} stray far points, which do not shape the result": int(scan.stray.sum()),
        "set aside {:,} points that are withheld or were generated before": int(
            (~scan.measured.evidence()).sum()
        ),
        "only {:,} points, so the result is a rough guess": len(scan.sample) * (len(scan.sample) < _SPARSE),
    }
    if notes := [text.format(number) for text, number in counts.items() if number]:
        say(f"{job.source}: {'; '.join(notes)}")


def _say_written(output: Path, result: io.Cloud) -> None:
    generated = 0 if result.generated is None else np.count_nonzero(result.generated)
    measured = len(result.points) - generated
    first = f"{measured:,} measured points, then " if measured else ""
    say(f"wrote {output}: {first}{generated:,} generated points")
