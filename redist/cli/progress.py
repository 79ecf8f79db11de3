"""A progress bar that shows only on a terminal, and only once the work has proved long."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def with_progress(items: Sequence[T], unit: str) -> Iterable[T]:
    from tqdm import tqdm

    return tqdm(items, unit=unit, delay=0.5, leave=False, disable=None)
