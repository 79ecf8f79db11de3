"""What the exploration calls and the pictures share."""

from __future__ import annotations

from typing import Any, TypeVar

from redist.errors import RedistError, shown

T = TypeVar("T")
TIE = 1e-9  # times this close, as a share of either, differ by rounding alone


def instance_of(kind: type[T], what: str, value: Any) -> T:
    if not isinstance(value, kind):
        raise RedistError(f"{what} must be a redist.{kind.__name__}, not {shown(value)}")
    return value
