"""Where each result of `complete` goes. Every path is checked before any work is done."""

import tempfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from sumi_refiner.io import READ_SUFFIXES, WRITE_SUFFIXES
from sumi_refiner.io.folders import point_files
from sumi_refiner.view import LIBRARIES


@dataclass(frozen=True)
class Job:
    source: Path
    output: Path
    picture: Path | None


def default_output(source: Path) -> Path:
    return Path(f"{source.resolve().name}-completed" if source.is_dir() else f"{source.stem}-completed.ply")


def plan_jobs(source: Path, output: Path, view: str | None) -> list[Job]:
    """One job for a file, or one for each scan below a folder."""
    source.stat()  # raises, naming it, if it is not there
    if source.is_dir():
        jobs = _folder_jobs(source, output, view)
    else:
        jobs = [file_job(source, output / _result_name(source.name) if output.is_dir() else output, view)]
    sources = {_identity(job.source) for job in jobs}
    written: dict[Path, Path] = {}
    for job in jobs:
        if job.output.exists() and _identity(job.output) in sources:
            raise ValueError(f"{job.output} is an input and would be lost; give another path to --output")
        if written.setdefault(job.output, job.source) != job.source:
            raise ValueError(
                f"{written[job.output]} and {job.source} would both make {job.output}; rename one"
            )
    return jobs


def file_job(source: Path, output: Path, view: str | None) -> Job:
    if output.suffix.lower() not in WRITE_SUFFIXES:
        raise ValueError(f"cannot write {output}: end its name in one of {' '.join(WRITE_SUFFIXES)}")
    if output.suffix.lower() in (".las", ".laz"):
        import_module("laspy")
    job = Job(source, output, _picture_path(output, view))
    for path in filter(None, (job.output, job.picture)):
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file; choose another name")
        _check_writable(path.parent, path)
    return job


def _folder_jobs(source: Path, output: Path, view: str | None) -> list[Job]:
    if view is not None and f".{view}" not in LIBRARIES:
        raise ValueError("for a folder, give --view png or --view html: a picture goes beside each result")
    if output.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{output} is within the input folder; give a folder outside it to --output")
    if output.is_file() or (not output.exists() and output.suffix.lower() in WRITE_SUFFIXES):
        raise ValueError(f"{source} is a folder, so --output must be a folder too, not {output}")
    names = point_files(source)
    if not names:
        raise ValueError(f"{source} has no file that ends in one of {' '.join(READ_SUFFIXES)}")
    _check_writable(next(folder for folder in (output, *output.parents) if folder.exists()), output)
    results = [output / _result_name(name) for name in names]
    return [
        Job(source / name, path, _picture_path(path, view)) for name, path in zip(names, results, strict=True)
    ]


def _result_name(name: str) -> str:
    """The scan's own name, with .ply added where its format cannot hold the result."""
    return name if Path(name).suffix.lower() in WRITE_SUFFIXES else f"{name}.ply"


def _picture_path(output: Path, view: str | None) -> Path | None:
    if view is None:
        return None
    path = output.with_name(f"{output.name}.{view}") if f".{view}" in LIBRARIES else Path(view)
    if path.suffix.lower() not in LIBRARIES:
        raise ValueError(f"--view takes png, html or a file name that ends in one of them, not {view}")
    import_module(LIBRARIES[path.suffix.lower()])
    return path


def _check_writable(folder: Path, wanted: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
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
