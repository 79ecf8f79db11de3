"""Writes the folder `strategies` with MindSpore's own protobuf classes and its merger. Needs MindSpore."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from mindspore.parallel import merge_pipeline_strategys
from mindspore.train.node_strategy_pb2 import ParallelStrategyMap


def item(matrix, tensor_map, shape, step=0, size=0, **more):
    layout = {"dev_matrix": matrix, "tensor_map": tensor_map, "tensor_shape": shape, "field": 0}
    return layout | {"opt_weight_shard_step": step, "opt_weight_shard_size": size} | more


def write_json(path, items, stage=0):
    nodes = {"matmul": {"stage": stage, "parallel_strategy": [[1]]}}
    record = {"current_stage": 1, "parallel_strategy_item": nodes, "parallel_layout_item": items}
    Path(path).write_text(json.dumps(record) + "\n")


def write_protobuf(path, items, stage=0):
    message = ParallelStrategyMap(current_stage=1)
    message.parallel_strategy_item.add(node_name="matmul").parallel_strategys.stage = stage
    for name, entry in items.items():
        layout = message.parallel_layout_item.add(param_name=name).parallel_layouts
        for key in ("dev_matrix", "tensor_map", "param_split_shape", "indices_offset"):
            value = entry.get(key, [])
            for numbers in value if value and isinstance(value[0], list) else [value]:
                getattr(layout, key).add(dim=numbers)
        for key in ("field", "opt_weight_shard_step", "opt_weight_shard_size"):
            setattr(layout, key, entry[key])
    Path(path).write_bytes(message.SerializeToString())


OPTIMIZER = {
    "embedding": item([2, 2], [0, -1], [12, 6], 2, 2),
    "w": item([2, 2], [-1, 0], [6, 10], 2, -1),
    "norm": item([2, 2], [-1], [6]),
}
TIED = {"embedding": item([1, 2], [-1, 0], [12, 6])}
STAGES = [TIED | {"w": item([1, 2], [0, -1], [6, 10])}, TIED | {"norm": item([1, 2], [-1], [6])}]
SPECIAL = {
    "nested": item([2, 2], [[0, 1], [-1]], None),
    "vector": item([2, 2], [[1, 0], []], None),
    "by_hand": item([2, 2], [0, -1], None, param_split_shape=[2, 5], indices_offset=[0, 2]),
}

folder = Path(__file__).resolve().parent / "strategies"
shutil.rmtree(folder, ignore_errors=True)
(folder / "stages").mkdir(parents=True)
os.chdir(folder)
write_json("optimizer.json", OPTIMIZER)
write_protobuf("optimizer.ckpt", OPTIMIZER)
write_protobuf("special.ckpt", SPECIAL)
write_json("stage_1.json", STAGES[1], 1)
with tempfile.TemporaryDirectory() as json_stages:
    for stage, items in enumerate(STAGES):
        write_json(f"{json_stages}/{stage}.json", items, stage)
        write_protobuf(f"stages/{stage}.ckpt", items, stage)
    merge_pipeline_strategys(json_stages, "merged.json")
merge_pipeline_strategys("stages", "merged.ckpt")
