"""The one exception that reports a user's mistake, and helpers that word it."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class Error(Exception):
    """Bad input or a missing prerequisite. The message names the cause and the cure."""


def choose[T](kind: str, name: str, table: Mapping[str, T]) -> T:
    """Look up `name`, in any letter case, or list the valid choices."""
    key = name.strip().lower()
    if key in table:
        return table[key]
    close = get_close_matches(key, table, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise Error(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(table)}.")


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def first_fault(error: "ValidationError") -> str:
    """The first fault that pydantic found, as `field: reason`."""
    fault = error.errors()[0]
    field = ".".join(map(str, fault["loc"]))
    reason = fault["msg"].removeprefix("Value error, ")
    return f"{field}: {reason}" if field else reason
