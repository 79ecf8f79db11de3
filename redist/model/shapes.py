"""The names, shapes and dtypes of a model's tensors, from a state dict, a table or safetensors headers."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from redist.base.dtypes import ITEMSIZE, dtype_name
from redist.base.files import read_records
from redist.errors import RedistError, check_keys, located, one_of, shown
from redist.layout.checks import checked_shape
from redist.model.patterns import spelled_out

Shapes = dict[str, tuple[tuple[int, ...], str | None]]

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_INDEX = "model.safetensors.index.json"
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
    if f"{kind}{bits}" in ITEMSIZE
}


def shapes_of(tensors: Any, folder: Path) -> Shapes:
    """Each name's shape, and its dtype if it has one. A path is relative to `folder`."""
    if isinstance(tensors, str | os.PathLike):
        entries = _checkpoint_entries(folder / Path(tensors).expanduser())
    elif isinstance(tensors, Mapping):
        entries = _table_entries(tensors)
    else:
        raise RedistError(
            f"expected a state dict, a table of shapes or a checkpoint's path, not {shown(tensors)}"
        )
    shapes: Shapes = {}
    for name, shape, dtype in entries:
        with located(name):
            if name in shapes:
                raise RedistError("the tensor is listed twice; keep one")
            shapes[name] = checked_shape(shape), None if dtype is None else dtype_name(dtype)
    if not shapes:
        raise RedistError("there are no tensors")
    return shapes


def _table_entries(tensors: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for pattern, entry in tensors.items():
        if isinstance(pattern, str) and hasattr(entry, "shape") and hasattr(entry, "dtype"):
            yield pattern, entry.shape, entry.dtype
            continue
        fields = entry if isinstance(entry, Mapping) else {"shape": entry}
        if "shape" not in fields:
            raise RedistError(
                f"{pattern}: the key 'shape' is missing; in TOML, put a name with dots in quotes"
            )
        with located(pattern):
            check_keys(fields, ("shape",), ("dtype",))
        for name in spelled_out(pattern):
            yield name, fields["shape"], fields.get("dtype")


def _checkpoint_entries(path: Path) -> Iterator[tuple[str, Any, Any]]:
    """A checkpoint is a safetensors file, an index of several, or a folder with either."""
    if (path / _INDEX).is_file():
        path /= _INDEX
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise RedistError(f"{path}: the folder has no .safetensors file")
    for file in _indexed_files(path) if path.suffix == ".json" else files:
        for name, entry in _header(file).items():
            if name != "__metadata__":
                with located(f"{file}: {name}"):
                    check_keys(entry, ("dtype", "shape", "data_offsets"))
                    dtype = _SAFETENSORS_DTYPES[one_of("dtype", entry["dtype"], _SAFETENSORS_DTYPES)]
                yield name, entry["shape"], dtype


def _indexed_files(index: Path) -> list[Path]:
    _, record = next(read_records(index), ("", None))
    files = record.get("weight_map") if isinstance(record, dict) else None
    if not isinstance(files, dict):
        raise RedistError(f"{index}: this is not a safetensors index, as it has no weight_map")
    return sorted({index.parent / str(name) for name in files.values()})


def _header(path: Path) -> dict[str, Any]:
    """Nothing after the header is read, so the file may end there."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length)) if length <= _MAX_HEADER_BYTES else None
    except OSError as error:
        raise RedistError(f"{path}: cannot read the file: {error.strerror}") from None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise RedistError(
            f"{path}: the file has no whole safetensors header; if it is a Git LFS pointer, fetch the file"
        )
    return header
