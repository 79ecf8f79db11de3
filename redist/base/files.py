"""Users' files as text and as JSON records."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from redist.base.text import bytes_text
from redist.errors import RedistError, shown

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


@contextmanager
def written_whole(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` only if the block ends well."""
    final = Path(os.path.realpath(path))
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device, such as /dev/stdout
        yield Path(path)
        return
    draft = final.with_name(f".{os.urandom(6).hex()}{final.suffix[:16]}")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        if final.exists():
            draft.chmod(final.stat().st_mode)
        draft.replace(final)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with written_whole(path) as draft:
        draft.write_text(text, encoding="utf-8")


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
