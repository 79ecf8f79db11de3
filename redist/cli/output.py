"""Standard output and error for a command whose reader may leave early."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO


class Output:
    """A stream that drops what nobody reads, as after `| head`.

    The command thus runs to its end, writes its files and exits with its true status.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # Python gives None for a stream closed from the start
        if isinstance(stream, io.TextIOWrapper):  # a name that the terminal cannot show is no failure
            stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        with self._dropping_after_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping_after_failure():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _dropping_after_failure(self) -> Iterator[None]:
        """Another failure, such as a full disk, is raised once: a second at exit would give status 120."""
        try:
            yield
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise
