"""Describes a model by rules that map name patterns to layouts."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from redist.base.dtypes import BITS, dtype_name
from redist.base.files import parse_toml, read_records, read_text
from redist.errors import RedistError, check_keys, located, shown
from redist.layout import Layout, Mesh
from redist.layout.notation import parse_layout, parse_mesh
from redist.model.patterns import first_matches
from redist.model.shapes import Shapes, shapes_of

Model = dict[str, tuple[Layout, Layout, str]]
_SIDES = ("source", "target")


def describe_model(
    tensors: Any = None, *, source: Mapping[str, Any], target: Mapping[str, Any], dtype: Any = None
) -> Model:
    """The `{name: (source, target, dtype)}` that `plan_model` takes.

    `tensors` is a state dict, a table of shapes, or the path of a safetensors checkpoint; `dtype`
    serves the shapes that have none. Each side is `{"mesh": ..., "layouts": {pattern: layout}}`, and
    may have "tensors" of its own. Its mesh is one for all tensors, or `{pattern: mesh}`.
    """
    return _described({"tensors": tensors, "source": source, "target": target, "dtype": dtype}, Path())


def read_model(path: str | os.PathLike[str]) -> Model:
    """`describe_model`, with its arguments from a TOML file, or a JSON file if it is named so."""
    if Path(path).suffix.lower() == ".json":
        records = [record for _, record in read_records(path)]
        record: Any = records[0] if len(records) == 1 else records
    else:
        text = read_text(path)
        with located(str(path)):
            record = parse_toml(text)
    with located(str(path)):
        check_keys(record, _SIDES, ("tensors", "dtype", "about"))
        return _described(record, Path(path).parent)


def _described(record: Mapping[str, Any], folder: Path) -> Model:
    default = None if record.get("dtype") is None else dtype_name(record["dtype"], BITS)

    def shapes_in(table: Mapping[str, Any]) -> Shapes:
        if table.get("tensors") is None:
            return {}
        with located("tensors"):
            found = shapes_of(table["tensors"], folder)
        return {name: (shape, dtype or default) for name, (shape, dtype) in found.items()}

    common, shapes = shapes_in(record), []
    for side in _SIDES:
        with located(side):
            check_keys(record[side], ("layouts",), ("mesh", "tensors"))
            shapes.append(shapes_in(record[side]) or common)
            if not shapes[-1]:
                raise RedistError("there are no tensors; give 'tensors' for both sides, or for this one")
    _check_same_tensors(*shapes)
    layouts = []
    for side in _SIDES:
        with located(side):
            layouts.append(_layouts(record[side], shapes[0]))
    return {name: (layouts[0][name], layouts[1][name], str(dtype)) for name, (_, dtype) in shapes[0].items()}


def _check_same_tensors(source: Shapes, target: Shapes) -> None:
    for side, absent in (("target", source.keys() - target), ("source", target.keys() - source)):
        if absent:
            others = f", as are {len(absent) - 1:,} more" if len(absent) > 1 else ""
            raise RedistError(f"{min(absent)!r} is missing from the {side}{others}; add or drop it")
    for name, (shape, dtype) in source.items():
        if dtype is None or target[name][1] is None:
            raise RedistError(f"{name!r} has no dtype; give it one, or give 'dtype' for all tensors")
        if (shape, dtype) != target[name]:
            raise RedistError(
                f"{name!r} is {dtype}{list(shape)} in the source, "
                f"but {target[name][1]}{list(target[name][0])} in the target; convert it on one side first"
            )


def _layouts(side: Mapping[str, Any], shapes: Shapes) -> dict[str, Layout]:
    rules, given = side["layouts"], side.get("mesh")
    with located("layouts"):
        if not isinstance(rules, Mapping):
            raise RedistError(f"expected a table from patterns to layouts, not {shown(rules)}")
        texts = {
            pattern: _text(pattern, text, "a layout, such as 'tp, _'") for pattern, text in rules.items()
        }
        rule_of = first_matches(rules, list(shapes))
    with located("mesh"):
        table = given if isinstance(given, Mapping) else {"*": given}
        meshes = {pattern: _mesh(pattern, mesh) for pattern, mesh in table.items()}
        mesh_of = first_matches(table, list(shapes))
    layout, found = cache(_layout), {}
    for name, (shape, _) in shapes.items():
        with located(f"{name}, under the pattern {rule_of[name]!r}"):
            found[name] = layout(texts[rule_of[name]], meshes[mesh_of[name]], shape)
    return found


def _text(pattern: str, given: Any, wanted: str) -> str:
    if not isinstance(given, str):
        hint = "; in TOML, put a pattern with dots in quotes" if isinstance(given, Mapping) else ""
        raise RedistError(f"{pattern}: expected {wanted}, not {shown(given)}{hint}")
    return given


def _mesh(pattern: str, given: Any) -> Mesh | None:
    if given is None or isinstance(given, Mesh):
        return given
    return parse_mesh(_text(pattern, given, "a mesh as text, such as 'dp=2, tp=4'"))


def _layout(text: str, mesh: Mesh | None, shape: tuple[int, ...]) -> Layout:
    """Dimensions that the text leaves out at the end are not cut, so one rule suits weights and biases."""
    fields: dict[str, Any] = {"mesh": mesh} | parse_layout(text)
    if "shape" in fields:
        raise RedistError("a rule takes its shapes from the tensors; remove its 'of (...)'")
    if fields["mesh"] is None:
        raise RedistError("there is no mesh; give the side a 'mesh', or end the rule as in 'on tp=8'")
    entries = fields["tensor_map"]
    while len(entries) > len(shape) and not entries[-1]:
        entries.pop()
    entries += [None] * (len(shape) - len(entries))
    return Layout(shape=shape, **fields)
