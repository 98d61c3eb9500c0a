"""Writing a file so that it appears whole or not at all."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_WAITS = (0.05, 0.2, 0.5, 1, 3)  # Seconds.
_IN_USE = (5, 32)  # Windows' "access is denied" and "sharing violation".


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path beside `path`, with the same suffix, and rename it once the block succeeds.

    An `OSError` from writing, such as a full disk, names `path`.
    """
    final = Path(path)
    temporary = final.with_name(f".{uuid.uuid4().hex}.tmp{final.suffix}")
    try:
        yield temporary
        _replace(temporary, final)
    except OSError as error:
        if error.filename not in (None, str(temporary), temporary):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(final)) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def _replace(temporary: Path, final: Path) -> None:
    """Windows refuses while either file is open, as a virus scanner or another reader has it for a moment."""
    for seconds in _WAITS:
        try:
            temporary.replace(final)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
        time.sleep(seconds)
    temporary.replace(final)
