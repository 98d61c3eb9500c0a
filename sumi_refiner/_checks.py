"""Errors that name the argument, what came and what was expected."""

from numbers import Integral

from torch import Tensor


def check_count(name: str, value: object, low: int = 1, high: int | None = None) -> None:
    """Require a whole number from `low` to `high`."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < low or (high is not None and value > high):  # type: ignore[operator]
        allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be a whole number {allowed}, got {value!r}")


def check_multiple(name: str, value: int, unit: int, unit_name: str = "", *, high: int) -> None:
    """Require a positive multiple of `unit`, up to `high`."""
    check_count(name, value, high=high)
    if value % unit:
        raise ValueError(
            f"{name} must be a multiple of {f'{unit_name} ({unit})' if unit_name else unit}, got {value}"
        )


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Require one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def check_rows(name: str, value: object, batch: int | str, rows: int | str, channels: int) -> None:
    """Require a floating (batch, rows, channels) tensor, where a letter stands for any positive size."""
    expected = (batch, rows, channels)
    if not isinstance(value, Tensor):
        came = type(value).__name__
    elif not value.is_floating_point():
        came = str(value.dtype)
    elif value.ndim == 3 and all(
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(value.shape, expected, strict=True)
    ):
        return
    else:
        came = str(tuple(value.shape))
        if value.ndim == 3 and value.shape[1] == channels != value.shape[2]:
            came += ", which looks channels-first: pass .transpose(1, 2)"
    raise ValueError(f"{name} must be a floating tensor of shape ({batch}, {rows}, {channels}), got {came}")
