"""Writing a file so that it appears whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path beside `path`, with the same suffix, and rename it once the block succeeds.

    An `OSError` from writing, such as a full disk, names `path`.
    """
    final = Path(path)
    temporary = final.with_name(f".{uuid.uuid4().hex}.tmp{final.suffix}")
    try:
        yield temporary
        temporary.replace(final)
    except OSError as error:
        if error.filename not in (None, str(temporary), temporary):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(final)) from error
    finally:
        with suppress(OSError):
            temporary.unlink()
