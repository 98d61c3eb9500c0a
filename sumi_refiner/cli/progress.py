"""The course of a command over one file or many: a bad file in a folder gets a line and stops no other."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import typer
from tqdm import tqdm

from sumi_refiner.cli.messages import EXPECTED_ERRORS, report, say

_REPEATS = 3  # of one note, before the rest are only counted


class Progress:
    def __init__(self, total: int, *, single: bool) -> None:
        self._total, self._single, self._failures = total, single, 0
        self._notes: Counter[str] = Counter()
        self._bar = tqdm(total=total, unit="file", disable=True if single else None, delay=0.5, leave=False)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """A step of one file's work. In a folder, its failure is reported and the command goes on."""
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(str(message))
            try:
                yield
            except EXPECTED_ERRORS as error:
                if self._single:
                    raise
                self._failures += 1
                report(error)
                self._bar.update()

    def done(self, output: Path, notes: Iterable[str]) -> None:
        for note in notes:
            self._notes[note] += 1
            if self._notes[note] <= _REPEATS:
                say(f"{output}: {note}")
        self._bar.update()

    def finish(self, verb: str, noun: str, output: Path) -> None:
        """Sum up a folder, and exit with status 1 if any file failed."""
        self._bar.close()
        for note, count in self._notes.items():
            if count > _REPEATS:
                say(f"and {count - _REPEATS:,} more: {note}")
        if not self._single:
            say(f"{verb} {self._total - self._failures:,} of {self._total:,} {noun} into {output}")
        if self._failures:
            raise typer.Exit(1)
