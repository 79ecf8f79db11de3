"""MindSpore's JSON strategy files: how each parameter of a model is sharded."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from redist.base.files import read_records
from redist.errors import RedistError, listed, located, shown, whole_number
from redist.layout import Layout, Mesh, block_count, copy_axes, digits_of
from redist.layout.mesh import factored
from redist.mindspore.layouts import checked_even, fixed_shape, named_map, to_mesh

_ALL_COPIES = -1
_MAX_FIELDS = 2**16


def read_strategy_file(path: str | os.PathLike[str]) -> dict[str, Layout]:
    """Each parameter's layout, by name.

    In a file merged from pipeline stages, a parameter lies on the ranks of each stage that has it.
    """
    if os.fspath(path).endswith(".ckpt"):
        raise RedistError(
            f"{path}: a protobuf strategy file holds no shapes; "
            "have MindSpore save the strategy under a name that ends in .json"
        )
    records = [record for _, record in read_records(path)]
    items = records[0].get("parallel_layout_item") if len(records) == 1 and type(records[0]) is dict else None
    if not items or not isinstance(items, dict):
        raise RedistError(
            f"{path}: expected one JSON object that has parameters under 'parallel_layout_item'"
        )
    stages: dict[str, dict[int, Any]] = {}
    for key, item in items.items():
        match = re.fullmatch(r"(\d{1,9})-(.+)", key, re.DOTALL)
        stage, name = (int(match[1]), match[2]) if match else (0, key)
        if stage in stages.setdefault(name, {}):
            raise RedistError(f"{path}: stage {stage} lists the parameter {shown(name)} twice; keep one")
        stages[name][stage] = item
    layouts = {}
    for name, by_stage in stages.items():
        with located(f"{path}: {name}"):
            layouts[name] = _on_stages(by_stage)
    return layouts


def _on_stages(by_stage: Mapping[int, Any]) -> Layout:
    stages = sorted(by_stage)
    item = by_stage[stages[0]]
    if len({_layout(by_stage[stage], [0]) for stage in stages}) > 1:
        raise RedistError(f"the stages {stages} shard it differently; give each stage's own file instead")
    return _layout(item, stages)


def _layout(item: Any, stages: Sequence[int]) -> Layout:
    for key in ("dev_matrix", "tensor_map", "tensor_shape"):
        if not isinstance(item, dict) or key not in item:
            raise RedistError(f"the key {key!r} is missing; add it")
    mesh, shape = to_mesh(item["dev_matrix"], None), fixed_shape(item["tensor_shape"])
    layout = Layout(mesh, shape, named_map(mesh, item["tensor_map"]))
    step = whole_number("opt_weight_shard_step", item.get("opt_weight_shard_step", 0))
    size = whole_number("opt_weight_shard_size", item.get("opt_weight_shard_size", 0), _ALL_COPIES)
    special = _special_rows(item, layout)
    if step and size:
        layout = _optimizer_sharded(layout, size)
        if special:
            raise RedistError("optimizer sharding cannot be read together with field or param_split_shape")
    if "cuts" not in special:
        checked_even(layout)
    return Layout(_staged(layout.mesh, stages), shape, layout.tensor_map, **special)


def _optimizer_sharded(layout: Layout, size: int) -> Layout:
    """Dimension 0 is cut again by unused axes, taken from the right until they make `size` parts."""
    mesh, spare = layout.mesh, copy_axes(layout)
    left = block_count(layout, spare) if size == _ALL_COPIES else size
    taken = {}
    for axis in reversed(spare):
        count = min(left, mesh.axes[axis])
        if left % count or mesh.axes[axis] % count:
            break
        if count > 1:
            taken[axis], left = count, left // count
    if left > 1 or (taken and not layout.shape):
        raise RedistError(
            f"opt_weight_shard_size {size} cannot be made from the unused axes, "
            f"of sizes {[mesh.axes[axis] for axis in spare]}, to cut dimension 0"
        )
    if not taken:
        return layout
    finer, parts = factored(mesh, [digits_of(mesh)[axis].stride * count for axis, count in taken.items()])
    first = (*layout.tensor_map[0], *(parts[axis][-1] for axis in reversed(taken)))
    return Layout(finer, layout.shape, [first, *layout.tensor_map[1:]])


def _special_rows(item: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """The layout's options for rows that are split by hand, or field by field."""
    given = listed("param_split_shape", item.get("param_split_shape", ()))
    sizes = [whole_number("each size in param_split_shape", size) for size in given]
    fields = whole_number("field", item.get("field", 0))
    if not sizes and fields <= 1:
        return {}
    rows, shards = (layout.shape[0], block_count(layout, layout.tensor_map[0])) if layout.shape else (1, 1)
    if sizes:
        if len(sizes) != shards or sum(sizes) != rows:
            raise RedistError(
                f"param_split_shape must be {shards} sizes that add up to {rows}, not {shown(sizes)}"
            )
        return {"cuts": {0: list(itertools.accumulate(sizes[:-1]))}}
    if fields > _MAX_FIELDS or rows % (fields * shards):
        raise RedistError(
            f"field must be at most {_MAX_FIELDS} and cut {rows} rows into parts that each divide "
            f"into {shards} shards, not be {fields}"
        )
    return {"segments": {0: [rows // fields] * fields}}


def _staged(mesh: Mesh, stages: Sequence[int]) -> Mesh:
    """Stage s owns the s-th run of ranks."""
    if stages == [0]:
        return mesh
    axes = mesh.axes if len(stages) == 1 else {"stage": len(stages)} | mesh.axes
    return Mesh(axes, [stage * mesh.size + position for stage in stages for position in range(mesh.size)])
