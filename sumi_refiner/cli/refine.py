"""`sumi-refiner refine`."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from sumi_refiner import io
from sumi_refiner.cli import options
from sumi_refiner.cli.jobs import (
    Job,
    check_inputs_survive,
    check_outside,
    default_output,
    listed,
    plan_jobs,
    quicken_imports,
    reader,
    scans_below,
)
from sumi_refiner.cli.messages import say
from sumi_refiner.cli.progress import Progress
from sumi_refiner.cli.results import Results
from sumi_refiner.io.folders import some, without_suffix
from sumi_refiner.io.precision import moved, narrowed

_TRIAL_POINTS = 128


def refine(
    prediction: Annotated[
        Path, Argument(metavar="PREDICTION", help="A network's completion, or a folder of them.")
    ],
    scan: Annotated[
        Path,
        Argument(
            metavar="SCAN", help="The scan that it completes, or a folder of scans with the same names."
        ),
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The result's file or folder. By default PREDICTION-refined."),
    ] = None,
    model: Annotated[
        str | None, Option(help="A saved refiner or its training run. By default the bundled one.")
    ] = None,
    steps: options.Steps = None,
    device: options.Device = None,
    columns: options.Columns = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Improve another network's completion of a scan, or a folder of them, with no training.

    A result has its prediction's rows, units and position, and in a folder its name and format too.
    """
    for path in (prediction, scan):
        path.stat()  # raises, naming it, if it is not there
    single = not prediction.is_dir()
    if single == scan.is_dir():
        raise ValueError(f"{prediction} and {scan} must be two files or two folders")
    default = default_output(prediction, "refined", Path(_result_name(f"a{prediction.suffix}")).suffix)
    if not single and output is not None:
        check_outside(output, scan)
    jobs = plan_jobs(prediction, output, default, _result_name)
    partners = [[scan]] if single else _partners(jobs, prediction, scan, output or default)
    scans = [path for found in partners for path in found]
    check_inputs_survive(jobs, scans)
    read, results = reader(columns, [*(job.source for job in jobs), *scans]), Results(overwrite=overwrite)
    progress = Progress(len(jobs), single=single)

    def checked_read(job: Job, found: list[Path]) -> tuple[io.Cloud, np.ndarray]:
        if not found:
            raise ValueError(f"{job.source} has no scan of the same name in {scan}")
        if len(found) > 1:
            raise ValueError(f"{job.source} could go with any of {some(map(str, found))}; name it after one")
        results.check(job.output, [job.source, *found])
        cloud, partial = read(job.source), read(found[0]).finite()
        return cloud, _as_stored(partial)[partial.evidence()]

    # A lone pair is read before torch is imported, so that a bad one is refused at once.
    with progress.attempt():
        lone_pair = checked_read(jobs[0], partners[0]) if single else None

    quicken_imports()
    from sumi_refiner.pipeline import refinement
    from sumi_refiner.pipeline.devices import to_device
    from sumi_refiner.refiner import SUMIRefiner

    refiner = to_device(
        SUMIRefiner.from_pretrained(model) if model else SUMIRefiner.from_pretrained(), device
    )
    if not single and (model or steps):  # so that an unfit one gets one line, and not one for each pair
        trial = np.random.default_rng(0).normal(size=(_TRIAL_POINTS, 3))
        refinement.refine(trial, trial, model=refiner, steps=steps)
    for job, found in zip(jobs, partners, strict=True):
        with progress.attempt():
            cloud, partial = lone_pair or checked_read(job, found)
            try:
                points = refinement.refine(_as_stored(cloud), partial, model=refiner, steps=steps)
            except ValueError as error:
                raise ValueError(f"{job.source} and {found[0]}: {error}") from error
            with results.writing(job.output, [job.source, *found]):
                notes = io.write_cloud(job.output, moved(cloud, points))
            if single:
                say(f"wrote {job.output}: {len(points):,} points")
            progress.done(job.output, notes)
    progress.finish("refined", "predictions", output or default)


def _as_stored(cloud: io.Cloud) -> np.ndarray:
    """(N, 3) float32 if the file's points were, so that the result is the one that Python gives for them."""
    return cloud.points if cloud.decimal else narrowed(cloud.points, (np.float32,))


def _result_name(name: str) -> str:
    """The prediction's own name, as a .ply where its format cannot be written."""
    return name if Path(name).suffix.lower() in io.WRITE_SUFFIXES else f"{_stem(name)}.ply"


def _partners(jobs: list[Job], predictions: Path, scans: Path, output: Path) -> list[list[Path]]:
    """The scans that may go with each prediction NAME: NAME in any format or, as in PCN, those in NAME/."""
    files = scans_below(scans, output)
    by_name: dict[str, list[str]] = {}
    by_folder: dict[str, list[str]] = {}
    for file in files:
        by_name.setdefault(_stem(file), []).append(file)
        by_folder.setdefault(file.rpartition("/")[0], []).append(file)
    names = [_stem(job.source.relative_to(predictions).as_posix()) for job in jobs]
    partners = [by_name.get(name) or by_folder.get(name, []) for name in names]
    if not any(partners):
        raise ValueError(
            f"no prediction has a scan of the same name: {predictions} has {some(names, 3)}, "
            f"and {scans} has {some(by_name, 3)}"
        )
    if unused := set(files).difference(*partners):
        say(f"{scans}: passed over scans that have no prediction: {listed(sorted(unused))}")
    return [[scans / file for file in found] for found in partners]


def _stem(file: str) -> str:
    return without_suffix(file.removesuffix(".bin") if file.endswith(".pcd.bin") else file)
