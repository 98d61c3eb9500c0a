"""Errors of use as one line each."""

import sys

from tqdm import tqdm

EXPECTED_ERRORS = (ValueError, OSError, ModuleNotFoundError, MemoryError)

_EXTRAS = {
    **dict.fromkeys(["laspy", "lazrs"], "las"),
    **dict.fromkeys(["matplotlib", "plotly"], "view"),
    **dict.fromkeys(["accelerate", "tensorboard", "h5py"], "train"),
}


def describe(error: BaseException) -> str:
    """The cause of an expected error and, where its own text has none, the remedy."""
    if isinstance(error, ModuleNotFoundError) and (name := (error.name or "").split(".")[0]) in _EXTRAS:
        return f"this needs {name}: pip install 'sumi-refiner[{_EXTRAS[name]}]'"
    if isinstance(error, OSError) and error.filename and error.strerror:
        if isinstance(error, FileNotFoundError):  # Each system has its own words for it.
            return f"{error.filename}: no such file or directory; check the path"
        remedy = "; check its permissions" if isinstance(error, PermissionError) else ""
        return f"{error.filename}: {error.strerror.lower()}{remedy}"
    if isinstance(error, MemoryError):
        return "out of memory; use a smaller input"
    return str(error)


def say(text: str, *, error: bool = False) -> None:
    """Print one line, clear of any progress bar. Control characters in a file's name are escaped."""
    line = " ".join(part.strip() for part in text.splitlines())
    printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
    tqdm.write(printable, file=sys.stderr if error else sys.stdout)


def report(error: BaseException) -> None:
    say(f"error: {describe(error)}", error=True)
