"""Which columns hold x, y and z: those that the user gives, or those that a header clearly names."""

import re
from collections.abc import Sequence

from sumi_refiner.io.cloud import AXES, excerpt

Columns = str | Sequence[str | int]

_NAMES = ("p?x|east(ing)?|rechtswert|points0", "p?y|north(ing)?|hochwert|points1", "p?z|points2")
_LESSER = ("e", "n", "h|elev(ation)?|height|alt(itude)?|depth|h(\xf6|oe)?he")  # where those are missing
_DRESSING = r"^pt|point(?!s\d)s?|pos(ition)?|coord(inate)?s?|vertex|loc(ation)?|world|utm|field|([cm]?m|ft)$"


def parse_columns(columns: Columns) -> list[str]:
    """The words of a `columns` argument: three names or numbers, or a name for each column in turn."""
    words = [str(word).strip() for word in (columns.split(",") if isinstance(columns, str) else columns)]
    if not (len(set(words) - {"0", ""}) == len(words) == 3 or names_each(words)):
        raise ValueError(
            "--columns takes the columns of x, y and z, by name or by number from 1 (2,3,4), "
            f"or a name for each column in turn (id,x,y,z); got {excerpt(','.join(words))}"
        )
    return words


def names_each(words: list[str]) -> bool:
    return sorted(word.lower() for word in words if word.lower() in AXES) == list(AXES)


def find_axes(header: list[str], words: list[str] | None = None) -> list[list[int]]:
    """For each of x, y and z, the columns that `words` give, or else those named like `X (m)` or `pos.x`."""
    if words and len(words) == 3 and all(map(str.isdecimal, words)):
        return [[int(word) - 1] for word in words]
    found = [[i for i, name in enumerate(header) if name.lower() == word.lower()] for word in words or AXES]
    if len(found) == 3 and all(found):
        return found
    if words:
        return find_axes(words) if names_each(words) else [[], [], []]
    cores = [re.sub(_DRESSING, "", re.sub(r"[(\[\uff08].*|[\W_]", "", name.lower())) for name in header]
    found = [[i for i, core in enumerate(cores) if re.fullmatch(names, core)] for names in _NAMES + _LESSER]
    return [best or other for best, other in zip(found[:3], found[3:], strict=True)]
