"""Errors whose message is written for the user, and the checks of input that raise them."""

import math
import numbers
import re


class SpectreError(Exception):
    """A problem that the message explains in full, such as a bad model, option or prompt."""


class InputError(SpectreError, ValueError):
    """A value that we cannot accept. Nothing else is affected."""


class StuckError(SpectreError):
    """A step has not ended. JAX would wait for it as Python exits, so the process must leave without its clean-up."""


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, to quote inside one of ours."""
    return str(error).strip().partition("\n")[0]


def check_int(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        raise InputError(f"{name} must be {describe_bounds(low, high)}, not {value}")


def check_number(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"{name} must be a number, not {value!r}")
    if value < low or not value <= high:  # Written so that NaN fails.
        raise InputError(f"{name} must be {describe_bounds(low, high)}, not {value}")


def check_token(name: str, value: object) -> str | None:
    if value is None or (isinstance(value, str) and re.fullmatch(r"[!-~]{1,1024}", value)):
        return value
    raise InputError(f"{name} must be 1 to 1024 printable ASCII characters, without spaces")


def describe_bounds(low: float | None, high: float | None) -> str:
    return f"at least {low}" if high in (None, math.inf) else f"between {low} and {high}"
