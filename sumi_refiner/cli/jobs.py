"""Which inputs make which result. Every path is checked before any work is done."""

import gc
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from sumi_refiner import io
from sumi_refiner.cli.messages import say
from sumi_refiner.io.folders import all_files, is_scan
from sumi_refiner.view import LIBRARIES

_MOST_NAMED = 20  # files of one kind, in a message


@dataclass(frozen=True)
class Job:
    source: Path
    output: Path
    picture: Path | None = None


def default_output(source: Path, ending: str, suffix: str) -> Path:
    """NAME-`ending` in the current folder, with `suffix` for a file."""
    return Path(f"{source.resolve().name}-{ending}" if source.is_dir() else f"{source.stem}-{ending}{suffix}")


def plan_jobs(
    source: Path,
    output: Path | None,
    default: Path,
    result_name: Callable[[str], str],
    view: str | None = None,
) -> list[Job]:
    """One job for a file, or one for each scan below a folder, named by `result_name`."""
    source.stat()  # raises, naming it, if it is not there
    output = output or default
    if source.is_dir():
        # The default is inside when the input is the current folder, and its name says what it holds.
        if output.resolve() != default.resolve():
            check_outside(output, source)
        jobs = _folder_jobs(source, output, result_name, view)
    else:
        jobs = [file_job(source, output / result_name(source.name) if output.is_dir() else output, view)]
    check_inputs_survive(jobs, [job.source for job in jobs])
    written: dict[Path, Path] = {}
    for job in jobs:
        if written.setdefault(job.output, job.source) != job.source:
            raise ValueError(
                f"{written[job.output]} and {job.source} would both make {job.output}; rename one"
            )
    return jobs


def file_job(source: Path, output: Path, view: str | None) -> Job:
    io.check_output_suffix(output)
    if output.suffix.lower() in (".las", ".laz"):
        import_module("laspy")
    job = Job(source, output, _picture_path(output, view))
    for path in filter(None, (job.output, job.picture)):
        _check_writable(path.parent, path)
    return job


def scans_below(folder: Path, output: Path) -> list[str]:
    """The relative paths of a folder's scans, outside `output`. Its other files are named in one line."""
    files = all_files(folder, skipping=output)
    scans, others = list(filter(is_scan, files)), [name for name in files if not is_scan(name)]
    if not scans:
        raise ValueError(f"{folder} has no file that ends in one of {' '.join(io.READ_SUFFIXES)}")
    if others:
        say(f"{folder}: passed over what is no point file: {listed(others)}")
    return scans


def listed(names: Iterable[str]) -> str:
    """Every name, but only a few where many have one extension."""
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(Path(name).suffix, []).append(name)
    return ", ".join(
        ", ".join(kind) if len(kind) <= _MOST_NAMED else f"{kind[0]} and {len(kind) - 1:,} more like it"
        for kind in kinds.values()
    )


def check_outside(output: Path, folder: Path) -> None:
    if output.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{output} is within the input folder {folder}; give one outside it to --output")


def check_inputs_survive(jobs: Sequence[Job], inputs: Iterable[Path]) -> None:
    """Not even --overwrite replaces a file that the command reads."""
    identities = set(map(_identity, inputs))
    for job in jobs:
        if job.output.exists() and _identity(job.output) in identities:
            raise ValueError(f"{job.output} is an input and would be lost; give another path to --output")


def reader(columns: str | None, inputs: Iterable[Path]) -> Callable[[Path], io.Cloud]:
    """A function that reads any of `inputs`, with --columns for those whose format leaves them open."""

    def has_columns(path: Path) -> bool:
        return path.suffix.lower() in io.COLUMN_SUFFIXES

    if columns is not None:
        io.parse_columns(columns)
        if not any(map(has_columns, inputs)):
            raise ValueError("--columns is for tables and .bin files, and no input is one; leave it out")
    return lambda path: io.read_cloud(path, columns=columns if has_columns(path) else None)


def quicken_imports() -> None:
    """Call before importing torch. Imports leave little garbage, and looking for it slows them down."""
    gc.set_threshold(200_000)


def _folder_jobs(
    source: Path, output: Path, result_name: Callable[[str], str], view: str | None
) -> list[Job]:
    if view is not None and f".{view}" not in LIBRARIES:
        raise ValueError("for a folder, give --view png or --view html: a picture goes beside each result")
    if output.is_file() or (not output.exists() and output.suffix.lower() in io.WRITE_SUFFIXES):
        raise ValueError(f"{source} is a folder, so --output must be a folder too, not {output}")
    _check_writable(next(folder for folder in (output, *output.parents) if folder.exists()), output)
    results = {source / name: output / result_name(name) for name in scans_below(source, output)}
    return [Job(path, result, _picture_path(result, view)) for path, result in results.items()]


def _picture_path(output: Path, view: str | None) -> Path | None:
    if view is None:
        return None
    path = output.with_name(f"{output.name}.{view}") if f".{view}" in LIBRARIES else Path(view)
    if path.suffix.lower() not in LIBRARIES:
        raise ValueError(f"--view takes png, html or a file name that ends in one of them, not {view}")
    import_module(LIBRARIES[path.suffix.lower()])
    return path


def _check_writable(folder: Path, wanted: Path) -> None:
    # `tempfile` would take a refusal on Windows for a clash of names, and try others without end.
    probe = folder / f".{uuid.uuid4().hex}.tmp"
    try:
        probe.touch(exist_ok=False)
        probe.unlink()
    except FileNotFoundError:
        raise ValueError(f"cannot write {wanted}: there is no folder {folder}; make it first") from None
    except OSError as error:
        raise ValueError(f"cannot write {wanted}: {error.strerror}; choose another folder") from None


def _identity(path: Path) -> tuple[int, int] | Path:
    """The same for every name of a file, through links and on disks that ignore case."""
    if not path.exists():  # a broken link, which fails in its turn
        return path
    status = path.stat()
    return status.st_dev, status.st_ino
