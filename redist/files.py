"""Users' files as text and as JSON records."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from redist.errors import RedistError, shown
from redist.text import bytes_text

MAX_FILE_BYTES = 2**30
_SPACE = re.compile(r"\s*")


def read_text(path: str | os.PathLike[str], *, limit: int = MAX_FILE_BYTES) -> str:
    too_large = RedistError(f"{path}: the file is over the limit of {bytes_text(limit)}; split it")
    try:
        if os.path.getsize(path) > limit:
            raise too_large
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(limit + 1)  # a pipe has no size to check beforehand
    except OSError as error:
        raise RedistError(f"{path}: cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RedistError(f"{path}:{line}: the file is not UTF-8 text; save it as UTF-8") from None
    if len(text) > limit:
        raise too_large
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {shown(key)} appears twice; keep one")
    return record


def read_records(path: str | os.PathLike[str]) -> Iterator[tuple[str, Any]]:
    """Each record of a file with its `file:line`: one JSON object, a JSON array, or JSON Lines."""
    text = read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def skip_space(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    at = skip_space(0)
    in_array = text.startswith("[", at)
    at = skip_space(at + in_array)
    line, counted = 1, 0
    while at < len(text) or in_array:
        line, counted = line + text.count("\n", counted, at), at
        if in_array and text.startswith("]", at):
            in_array, at = False, skip_space(at + 1)
            continue
        try:
            record, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise RedistError(f"{path}:{line}: broken JSON: {error.msg} ({where})") from None
        except RecursionError:
            raise RedistError(f"{path}:{line}: the JSON is nested too deeply") from None
        except ValueError as error:
            raise RedistError(f"{path}:{line}: {error}") from None
        yield f"{path}:{line}", record
        at = skip_space(end)
        if in_array and text.startswith(",", at):
            at = skip_space(at + 1)
