"""Which files a command may replace: its own earlier results for the same input, and nothing else.

Not every format has room for a signature, and a file beside the results would trip a script that loads all
of a folder. So the user's application folder keeps a fingerprint of each result.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import typer


class Results:
    def __init__(self, *, overwrite: bool) -> None:
        self._overwrite = overwrite
        self._folder = Path(typer.get_app_dir("sumi-refiner")) / "results"

    def check(self, path: Path, inputs: Sequence[Path]) -> None:
        """Refuse if a result for `inputs` at `path` would destroy something."""
        if not os.path.lexists(path):
            return
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file; choose another name")
        if not self._overwrite and not (path.exists() and self._knows(_fingerprint(path, inputs))):
            source = f" for {inputs[0]}" if inputs else ""
            raise ValueError(
                f"{path} exists and is not an earlier result{source}; give another --output, or --overwrite"
            )

    @contextmanager
    def writing(self, path: Path, inputs: Sequence[Path]) -> Iterator[None]:
        """Let the block write `path`, and remember it."""
        self.check(path, inputs)  # again, since the work may have taken long
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
        if not self._knows(fingerprint := _fingerprint(path, inputs)):
            # Appending is safe beside another process. If it fails, a rerun only needs --overwrite.
            with suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                with self._list_for(fingerprint).open("ab") as stream:
                    stream.write(fingerprint + b"\n")

    def _knows(self, fingerprint: bytes) -> bool:
        try:
            return fingerprint in self._list_for(fingerprint).read_bytes()
        except OSError:
            return False

    def _list_for(self, fingerprint: bytes) -> Path:
        """One of 256 files, so that each stays short."""
        return self._folder / fingerprint[:2].decode()


def _fingerprint(path: Path, inputs: Sequence[Path]) -> bytes:
    """Of a result's name, its contents, and the way to its inputs, which is the same in a moved project."""
    checksum, folder = 0, path.parent.resolve()
    with path.open("rb") as stream:
        while block := stream.read(2**20):
            checksum = zlib.crc32(block, checksum)
    sources = [
        os.path.relpath(source, folder) if source.drive == folder.drive else str(source)
        for source in map(Path.resolve, inputs)
    ]
    return hashlib.sha256(json.dumps([path.name, checksum, sources]).encode()).hexdigest()[:20].encode()
