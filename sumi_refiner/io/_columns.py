"""Which columns hold x, y and z: those that the user gives, or those that a header clearly names."""

import re
from collections.abc import Sequence

from sumi_refiner.io.cloud import AXES, excerpt

Columns = str | Sequence[str | int]

# For each axis, its names and then those that count only where none of the first is there.
_AXIS_NAMES = (
    ("x|east(ing)?|rechtswert", "e"),
    ("y|north(ing)?|hochwert", "n"),
    ("z", "h|elev(ation)?|height|alt(itude)?|depth|h.e?he"),
)
_FILLERS = re.compile(
    r"p|pt|points?|pos(ition)?|coord(inate)?s?|vertex|loc(ation)?|world|utm|field|[cm]?m|ft"
)
_UNITS = re.compile(r"\s*[(\[\uff08].*?[)\]\uff09]")


def parse_columns(columns: Columns) -> list[str]:
    """The words of a `columns` argument: three names or numbers, or a name for each column in turn."""
    words = [str(word).strip() for word in (columns.split(",") if isinstance(columns, str) else columns)]
    three = len(set(words)) == len(words) == 3 and not {"0", ""} & set(words)
    if not three and not names_each(words):
        raise ValueError(
            "--columns takes the columns of x, y and z, by name or by number from 1 (2,3,4), "
            f"or a name for each column in turn (id,x,y,z); got {excerpt(','.join(words))}"
        )
    return words


def names_each(words: list[str]) -> bool:
    """Whether `words` can be a header: x, y and z are among them, once each."""
    return sorted(word.lower() for word in words if word.lower() in AXES) == list(AXES)


def given_axes(words: list[str], header: list[str], width: int) -> list[int] | None:
    """The positions of x, y and z that `words` give in a table `width` wide, if they fit it."""
    names, lowered = [name.lower() for name in header], [word.lower() for word in words]
    if len(words) == 3 and all(word.isdecimal() for word in words):
        axes = [int(word) - 1 for word in words]
    elif len(words) == 3 and set(words) <= set(header):
        axes = [header.index(word) for word in words]
    elif len(words) == 3 and set(lowered) <= set(names):
        axes = [names.index(word) for word in lowered]
    elif names_each(words):
        axes = [lowered.index(axis) for axis in AXES]
    else:
        return None
    return axes if max(axes) < width and min(axes) >= 0 and len(set(axes)) == 3 else None


def axis_candidates(header: list[str]) -> list[list[int]]:
    """For each of x, y and z, the positions of the names that could mean it: `X (m)`, but not `SD X`."""
    plain = [[i for i, name in enumerate(header) if name.lower() == axis] for axis in AXES]
    if all(plain):
        return plain
    cores = [_core(name) for name in header]

    def matching(pattern: str) -> list[int]:
        return [i for i, core in enumerate(cores) if re.fullmatch(pattern, core)]

    return [matching(names) or matching(lesser) for names, lesser in _AXIS_NAMES]


def without_units(text: str) -> str:
    return _UNITS.sub("", text)


def _core(name: str) -> str:
    """A name without its units and the words that only say that it is a position."""
    name = re.sub(r"(?i)points[:_]([012])", lambda match: AXES[int(match[1])], name)  # ParaView's
    words = re.split(
        r"[\s_.:/-]+|(?<=[a-z])(?=[A-Z])|(?i:(?<=point)|(?<=coord)|(?<=pos))(?=[XYZxyz]$)",
        without_units(name),
    )
    return " ".join(word for word in map(str.lower, words) if word and not _FILLERS.fullmatch(word))
