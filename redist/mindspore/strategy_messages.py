"""The protobuf form of a MindSpore strategy file, built here so that MindSpore need not be installed."""

from __future__ import annotations

from functools import cache
from typing import Any

from redist.errors import RedistError

# Each message's fields in the order of their numbers, as `name: type`. A star marks a repeated one.
_SCHEMA = {
    "File": {"current_stage": "uint32", "parallel_strategy_item": "Node*", "parallel_layout_item": "Item*"},
    "Node": {"node_name": "string", "parallel_strategys": "Strategies"},
    "Strategies": {"stage": "uint32", "parallel_strategy": "List*"},
    "Item": {"param_name": "string", "parallel_layouts": "Layout"},
    "Layout": {
        **dict.fromkeys(("dev_matrix", "tensor_map", "param_split_shape", "indices_offset"), "List*"),
        **dict.fromkeys(("field", "opt_weight_shard_step", "opt_weight_shard_size"), "int32"),
    },
    "List": {"dim": "int64*"},
}


@cache
def strategy_message() -> Any:
    """A class that reads and writes as MindSpore's ParallelStrategyMap does."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    schema, kinds = descriptor_pb2.FileDescriptorProto(name="strategy"), descriptor_pb2.FieldDescriptorProto
    for name, fields in _SCHEMA.items():
        message = schema.message_type.add(name=name)
        for number, (key, written) in enumerate(fields.items(), 1):
            kind = written.removesuffix("*")
            label = kinds.LABEL_OPTIONAL if kind == written else kinds.LABEL_REPEATED
            field = message.field.add(name=key, number=number, label=label)
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, kind
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("File"))


def decoded(data: bytes) -> tuple[int, list[tuple[str, dict[str, Any]]]]:
    """A file's own stage, and each parameter's name and entry as the JSON form would hold it."""
    from google.protobuf.message import DecodeError

    try:
        message = strategy_message().FromString(data)
        items = message.parallel_layout_item
    except (DecodeError, UnicodeDecodeError):
        items = []
    if not items or not all(item.param_name and isinstance(item.param_name, str) for item in items):
        raise RedistError(
            "this is not a whole protobuf strategy file with parameters; a JSON one must be named *.json"
        )
    stage = next((node.parallel_strategys.stage for node in message.parallel_strategy_item), 0)
    return stage, [(item.param_name, _entry(item.parallel_layouts)) for item in items]


def _entry(layout: Any) -> dict[str, Any]:
    def first(lists: Any) -> list[int]:
        return list(lists[0].dim) if lists else []

    # One list is a flat map. Several are one for each dimension, with empty ones as padding.
    nested = [list(axes.dim) for axes in layout.tensor_map if axes.dim]
    return {
        "dev_matrix": first(layout.dev_matrix),
        "tensor_map": nested if len(layout.tensor_map) > 1 else first(layout.tensor_map),
        "param_split_shape": first(layout.param_split_shape),
        "field": layout.field,
        "opt_weight_shard_step": layout.opt_weight_shard_step,
        "opt_weight_shard_size": layout.opt_weight_shard_size,
    }
