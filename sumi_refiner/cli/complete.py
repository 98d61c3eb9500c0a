"""`sumi-refiner complete` and `sumi-refiner demo`."""

import gc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer
from tqdm import tqdm
from typer import Argument, Option

from sumi_refiner import io, view
from sumi_refiner.cli.jobs import Job, default_output, file_job, plan_jobs
from sumi_refiner.cli.messages import EXPECTED_ERRORS, describe, report, say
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
        Option(help="The axis that points up: x, y, z, -x, -y or -z. By default y; z for LAS and KITTI."),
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
    steps: Annotated[
        int | None, Option(min=1, help="Reverse diffusion steps. By default the model's.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same result.")] = 0,
    device: Annotated[
        str | None, Option(help="Such as cpu or cuda:1. By default the GPU if there is one.")
    ] = None,
) -> None:
    """Complete a scan of one object, or every scan in a folder.

    The result is in the scan's own units and position: the measured points, unchanged, then generated ones.
    """
    upright(up or "y")
    output = output or default_output(source)
    jobs = plan_jobs(source, output, picture)
    single, failures = not source.is_dir(), 0
    # A lone file is read before torch is imported, so that a bad one is refused at once.
    lone_cloud = io.read_cloud(source) if single else None

    gc.set_threshold(200_000)  # imports leave little garbage, and looking for it slows them down
    from sumi_refiner import pipeline

    def fail(error: BaseException) -> None:
        nonlocal failures
        if single:
            raise error
        failures += 1
        report(error)
        progress.update()

    def prepare(job: Job) -> "Scan":
        cloud = lone_cloud or io.read_cloud(job.source)
        try:
            return pipeline.prepare(cloud, up=up or io.default_up(job.source), seed=seed)
        except ValueError as error:
            raise ValueError(f"cannot complete {job.source}: {error}") from error

    network = pipeline.load_model(model, device)
    if network.config["frame"] == "data":
        say(f"note: {model} was trained on posed benchmark shapes, and may misread other scans", error=True)
    size = _CPU_BATCH if next(network.parameters()).is_cpu else _GPU_BATCH
    with tqdm(total=len(jobs), unit="scan", disable=True if single else None) as progress:
        for batch in _batches(jobs, prepare, fail, size):
            results = pipeline.generate([scan for _, scan in batch], network, count=count, steps=steps)
            for (job, scan), generated in zip(batch, results, strict=True):
                try:
                    _save(job, scan, generated, up or io.default_up(job.source), generated_only)
                except EXPECTED_ERRORS as error:
                    fail(error)
                    continue
                _say_set_aside(job, scan)
                progress.update()
                if single:
                    _say_written(job, 0 if generated_only else len(scan.measured.points), len(generated))
    if not single:
        say(f"completed {len(jobs) - failures:,} of {len(jobs):,} scans into {output}")
    if failures:
        raise typer.Exit(1)


def demo(
    output: Annotated[Path, Option("--output", "-o", help="The result's file.")] = Path("sumi-demo.ply"),
) -> None:
    """Complete a simulated depth scan of an armchair, and draw it."""
    from sumi_refiner import pipeline
    from sumi_refiner.data.simulate import demo_scan

    job = file_job(output.with_name(f"{output.stem}-scan.ply"), output, None)
    scan = pipeline.prepare(io.Cloud(demo_scan()))
    (generated,) = pipeline.generate([scan], pipeline.load_model())
    io.write_cloud(job.source, scan.measured)
    say(f"wrote {job.source}: the scan, one depth view of an armchair")
    _save(job, scan, generated, "y", generated_only=False)
    _say_written(job, len(scan.measured.points), len(generated))
    for suffix in view.LIBRARIES:
        try:
            view.show(scan.measured.points, generated, output.with_suffix(suffix), title="An armchair")
            say(f"wrote {output.with_suffix(suffix)}")
        except ModuleNotFoundError as error:
            say(f"no {suffix} picture: {describe(error)}")


def _batches(
    jobs: Iterable[Job], prepare: Callable[[Job], "Scan"], fail: Callable[[BaseException], None], size: int
) -> Iterator[list[tuple[Job, "Scan"]]]:
    batch: list[tuple[Job, Scan]] = []
    for job in jobs:
        try:
            batch.append((job, prepare(job)))
        except EXPECTED_ERRORS as error:
            fail(error)
        if len(batch) == size or sum(len(scan.measured.points) for _, scan in batch) > _BATCH_POINTS:
            yield batch
            batch = []
    if batch:
        yield batch


def _save(job: Job, scan: "Scan", generated: np.ndarray, up: str, generated_only: bool) -> None:
    job.output.parent.mkdir(parents=True, exist_ok=True)
    if generated_only:
        marks = np.ones(len(generated), dtype=bool)
        result = replace(scan.measured, points=generated, colours=None, triangles=None, generated=marks)
    else:
        result = scan.joined(generated)
    io.write_cloud(job.output, result)
    if job.picture is not None:
        view.show(scan.measured.points[~scan.stray], generated, job.picture, title=job.source.name, up=up)


def _say_set_aside(job: Job, scan: "Scan") -> None:
    counts = {
        "left out {:,} non-finite rows": scan.non_finite,
        "left out {:,} rows of zero padding": scan.padding,
        "set aside {:,} stray far points, which do not shape the result": int(scan.stray.sum()),
        "only {:,} points, so the result is a rough guess": len(scan.sample) * (len(scan.sample) < _SPARSE),
    }
    if notes := [text.format(number) for text, number in counts.items() if number]:
        say(f"{job.source}: {'; '.join(notes)}")


def _say_written(job: Job, measured: int, generated: int) -> None:
    first = f"{measured:,} measured points, then " if measured else ""
    say(f"wrote {job.output}: {first}{generated:,} generated points")
    if job.picture is not None:
        say(f"wrote {job.picture}")
