"""Several methods side by side, and the files that report them."""

import csv
import io
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from sumi_refiner._atomic import atomic_path
from sumi_refiner.evaluation.columns import METRICS, scaled
from sumi_refiner.evaluation.comparison import Change, Comparison
from sumi_refiner.evaluation.printing import Grid, as_latex, as_markdown, as_text, printable
from sumi_refiner.evaluation.scores import Scores, figure

_MOST_ACROSS = 8  # Categories. More go down the page.


@dataclass(frozen=True)
class Table:
    """What `compare` returns. `str()` of it is the table.

    Attributes:
        methods: the scores of each method, on the same samples.
        bases: for each refined method, the one whose predictions it refines.
    """

    methods: dict[str, Scores]
    bases: dict[str, str] = field(default_factory=dict)

    def change(self, method: str, metric: str | None = None, against: str | None = None) -> Change:
        """Return the change in `metric` from the method `against`. Each is by default the first."""
        before = self._first if against is None else self.methods[against]
        return Comparison(before, self.methods[method]).change(metric)

    def to_dict(self) -> dict[str, Any]:
        """Each method's scores and the changes, ready for `json.dumps`."""
        changes = [
            {"method": method, "against": against, **{name: each._asdict() for name, each in changes.items()}}
            for (method, against), changes in self._changes.items()
        ]
        return {
            "methods": {name: scores.to_dict() for name, scores in self.methods.items()},
            "changes": changes,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .tex, .md, .csv or .json file."""
        text = writer(path)(self)
        with atomic_path(path) as temporary:
            temporary.write_bytes(text.encode())

    def __str__(self) -> str:
        return as_text(self._grids(), self._lines())

    @property
    def _first(self) -> Scores:
        return next(iter(self.methods.values()))

    @cached_property
    def _changes(self) -> dict[tuple[str, str], dict[str, Change]]:
        """Each method against the first, and then each refined one against its own base."""
        first, *others = self.methods
        pairs = dict.fromkeys([*((method, first) for method in others), *self.bases.items()])
        return {
            (method, against): {name: self.change(method, name, against) for name in self._first.per_sample}
            for method, against in pairs
        }

    def _grids(self) -> list[Grid]:
        protocol, columns = self._first.protocol, self._first.columns
        metrics = [name for name in columns if name in METRICS]
        titles = {name: columns[name] + scaled(name, protocol) for name in metrics}
        overall = [scores.overall for scores in self.methods.values()]
        grids = [
            self._ranked(
                f"{protocol.name}: {', '.join(titles.values())}",
                list(columns.items()),
                [[means.get(name) for name in columns] for means in overall],
            )
        ]
        if self._changes:
            grids.append(self._grid_of_changes(metrics))
        categories = list(self._first.categories)
        for name in metrics if len(categories) > 1 else ():
            grid = self._ranked(
                f"{titles[name]} by category",
                [(name, heading) for heading in (*categories, "overall")],
                [
                    [means.get(name) for means in (*scores.categories.values(), scores.overall)]
                    for scores in self.methods.values()
                ],
            )
            grids.append(grid if len(categories) <= _MOST_ACROSS else grid.transposed("category", averages=1))
        return grids

    def _grid_of_changes(self, metrics: list[str]) -> Grid:
        """Two rows for each pair, the changes over their intervals, so that it fits a page."""
        title, rows = "Relative change", []
        for (method, against), changes in self._changes.items():
            rows.append([method, *(str(Change(changes[name].mean)) for name in metrics)])
            rows.append([f"against {against}", *(changes[name].brackets for name in metrics)])
        if any(cell for row in rows[1::2] for cell in row[1:]):
            title += ", with its 95% interval from resampling the shapes"
        return Grid(title, ["method", *(METRICS[name].heading for name in metrics)], rows)

    def _ranked(self, title: str, columns: list[tuple[str, str]], values: list[list[float | None]]) -> Grid:
        """A row of `values` for each method. `columns` has the metric and the heading of each."""
        rows = [[method, *map(figure, row)] for method, row in zip(self.methods, values, strict=True)]
        best = set()
        for column, (name, _) in enumerate(columns if len(rows) > 1 else (), 1):
            known = [value for row in values if (value := row[column - 1]) is not None]
            if known:  # Figures that print alike are equally good.
                top = figure(max(known) if name in METRICS and METRICS[name].higher_is_better else min(known))
                best |= {(place, column) for place, row in enumerate(rows) if row[column] == top}
        return Grid(title, ["method", *(heading for _, heading in columns)], rows, best)

    def _lines(self) -> list[tuple[str, str]]:
        """What all methods share is said once, and the rest with the names of those that it holds for."""
        holders: dict[str, dict[str, list[str]]] = {}
        for method, scores in self.methods.items():
            for name, text in scores.lines():
                holders.setdefault(name, {}).setdefault(text, []).append(method)
        return [
            (name if len(methods) == len(self.methods) else f"{name} ({', '.join(methods)})", text)
            for name, texts in holders.items()
            for text, methods in texts.items()
        ]

    def _csv(self) -> str:
        """A row for each method and category. An overall row also has the change from the first method."""
        first, columns = next(iter(self.methods)), list(self._first.columns)
        parts = ("change", "low", "high")
        changed = [f"{name}_{part}" for name in self._first.per_sample for part in parts if self._changes]
        stream = io.StringIO()
        rows = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
        rows.writerow(["method", "category", "samples", *columns, *changed])
        for method, scores in self.methods.items():
            changes = self._changes.get((method, first), {}).values()
            figures = [value for each in changes for value in (each.mean, *(each.interval or (None, None)))]
            for category, means in scores.categories.items():
                rows.writerow(
                    _csv_row(method, category, [means["samples"], *map(means.get, columns)], len(changed))
                )
            overall = [len(scores.labels), *map(scores.overall.get, columns), *figures]
            rows.writerow(_csv_row(method, "overall", overall, len(changed) - len(figures)))
        return stream.getvalue()


def _csv_row(method: str, category: str, figures: Sequence[float | None], blanks: int) -> list[Any]:
    # A spreadsheet runs a cell that starts with one of these signs, even in quotes.
    names = [
        "'" * name.lstrip().startswith(tuple("=+-@")) + name for name in map(printable, (method, category))
    ]
    return [*names, *figures, *[None] * blanks]


_WRITERS: dict[str, Callable[[Table], str]] = {
    ".tex": lambda table: as_latex(table._grids(), table._lines()),
    ".md": lambda table: as_markdown(table._grids(), table._lines()),
    ".csv": Table._csv,
    ".json": lambda table: json.dumps(table.to_dict(), indent=2) + "\n",
}


def writer(path: str | os.PathLike[str]) -> Callable[[Table], str]:
    """Return the function that gives the contents of `path`, by its suffix."""
    if (suffix := Path(path).suffix.lower()) not in _WRITERS:
        raise ValueError(f"cannot write {path}: end a table's name in one of {', '.join(_WRITERS)}")
    return _WRITERS[suffix]
