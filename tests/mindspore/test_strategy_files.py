import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from redist import Layout, Plan, RedistError
from redist.cli import main
from redist.mindspore import read_strategy_file
from redist.mindspore.strategy_files import read_strategies, whole_shape

SAMPLES = Path(__file__).parent / "strategies"  # written by record_strategies.py


def item(matrix, tensor_map, shape, step=0, size=0, **more):
    layout = {"dev_matrix": matrix, "tensor_map": tensor_map, "tensor_shape": shape, "field": 0}
    return layout | {"opt_weight_shard_step": step, "opt_weight_shard_size": size} | more


@pytest.fixture
def write(tmp_path):
    def write(items, name="strategy.json", stage=0):
        nodes = {"matmul": {"stage": stage, "parallel_strategy": [[1]]}}
        content = {"current_stage": 1, "parallel_strategy_item": nodes, "parallel_layout_item": items}
        (tmp_path / name).write_text(json.dumps(content, indent=1))
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (item([4, 2], [0, -1], [8, 8]), "axis0, _ of (8, 8) on axis1=4, axis0=2"),
        (item([4, 2], [0, -1], [8, 8], 0, -1), "axis0, _ of (8, 8) on axis1=4, axis0=2"),
        (item([4, 2], [0, -1], [8, 8], 2, 4), "axis0*axis1, _ of (8, 8) on axis1=4, axis0=2"),
        (item([4, 2], [1, 0], [8, 8], 2, -1), "axis1, axis0 of (8, 8) on axis1=4, axis0=2"),
        (item([2, 2, 2], [1], [8], 1, -1), "axis1*axis2*axis0 of (8) on axis2=2, axis1=2, axis0=2"),
        (item([2, 2, 2], [1], [8], 1, 2), "axis1*axis0 of (8) on axis2=2, axis1=2, axis0=2"),
        (item([6, 2], [-1, 0], [6, 2], 2, 3), "axis1.1, axis0 of (6, 2) on axis1.0=2, axis1.1=3, axis0=2"),
    ],
)
def test_optimizer_shards_take_unused_axes_from_the_right(write, given, expected):
    assert read_strategy_file(write({"w": given})) == {"w": Layout.parse(expected)}


def rows_of(layout, rank):
    return [row for piece in layout.pieces(rank) for row in range(piece.box[0].start, piece.box[0].stop)]


def test_rows_split_by_hand_or_by_field(write):
    by_hand = item([2], [0, -1], [7, 4], param_split_shape=[2, 5], indices_offset=[0, 2])
    layouts = read_strategy_file(write({"hand": by_hand, "field": item([2], [0, -1], [12, 4], field=3)}))
    assert rows_of(layouts["hand"], 1) == [2, 3, 4, 5, 6]
    assert rows_of(layouts["field"], 1) == [2, 3, 6, 7, 10, 11]


def test_each_stage_owns_its_run_of_ranks(write):
    cut = item([2], [0], [4])
    layouts = read_strategy_file(write({"0-tied": cut, "1-layer-1.w": cut, "2-tied": cut}))
    assert layouts["layer-1.w"].mesh.ranks == (2, 3)
    assert layouts["tied"].mesh.ranks == (0, 1, 4, 5)
    assert rows_of(layouts["tied"], 1) == rows_of(layouts["tied"], 5) == [2, 3]


def test_a_single_device_has_an_empty_matrix(write):
    assert read_strategy_file(write({"w": item([], [-1], [4])}))["w"].local_shape(0) == (4,)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({}, "parameters under 'parallel_layout_item'"),
        ({"w": {"dev_matrix": [2]}}, "w: the key 'tensor_map' is missing"),
        ({"w": item([2], [0], [7])}, "w: dimension 0 of size 7"),
        ({"w": item([4, 2], [0], [4], 2, 4)}, "does not divide into 8"),
        ({"w": item([4, 2], [0], [24], 2, 3)}, "opt_weight_shard_size 3 cannot be made"),
        ({"w": item([4, 2], [0], [16], 2, 8)}, "opt_weight_shard_size 8 cannot be made"),
        ({"w": item([2], [0], [8], param_split_shape=[2, 5])}, "2 sizes that add up to 8"),
        ({"w": item([2], [0], [8], field=3)}, "field must"),
        ({"w": item([2, 2], [0], [8], 2, 2, field=2)}, "together with field"),
        ({"0-w": item([2], [0], [8]), "1-w": item([2], [-1], [8])}, "shard it differently"),
        ({"0-w": item([2], [0], [8]), "w": item([2], [0], [8])}, "twice"),
    ],
)
def test_bad_files_are_named(write, items, message):
    with pytest.raises(RedistError, match=message):
        read_strategy_file(write(items))


def test_a_stage_s_own_file_lies_on_its_own_ranks(write, tmp_path):
    cut = item([4], [0, -1], [64, 32])
    assert read_strategy_file(write({"w": cut}, stage=1))["w"].mesh.ranks == (4, 5, 6, 7)
    write({"w": cut}, "other_rank.json", stage=1)
    write({"w": cut}, "last.json", stage=3)
    assert read_strategy_file(tmp_path)["w"].mesh.ranks == (4, 5, 6, 7, 12, 13, 14, 15)
    write({"w": item([4], [-1, 0], [64, 32])}, "stale.json", stage=1)
    with pytest.raises(RedistError, match="another file of stage 1 shards 'w' differently"):
        read_strategy_file(tmp_path)


@pytest.mark.parametrize(
    ("name", "twin_name"),
    [
        ("optimizer.ckpt", "optimizer"),
        ("merged.ckpt", "merged"),
        ("stages", "merged"),
        ("stages/1.ckpt", "stage_1"),
    ],
)
def test_a_protobuf_file_reads_as_its_json_twin(name, twin_name):
    twin = read_strategy_file(SAMPLES / f"{twin_name}.json")
    shapes = {name: layout.shape for name, layout in twin.items()}
    assert read_strategy_file(SAMPLES / name, shapes=shapes) == twin
    for key, layout in read_strategy_file(SAMPLES / name).items():
        assert (layout.mesh, layout.tensor_map) == (twin[key].mesh, twin[key].tensor_map)
        assert [str(size) for size in layout.shape] == [f"dim{dim}" for dim in range(len(layout.shape))]


def test_a_shard_tells_the_whole_shape():
    twin = read_strategy_file(SAMPLES / "optimizer.json")
    for name, stages in read_strategies(SAMPLES / "optimizer.ckpt").items():
        assert whole_shape(stages[0], twin[name].local_shape(0)) == twin[name].shape


def test_nested_maps_and_rows_split_by_hand_in_protobuf():
    layouts = read_strategy_file(SAMPLES / "special.ckpt", shapes={"nested": [8, 2], "vector": [8]})
    assert {name: str(layout).partition(" on ")[0] for name, layout in layouts.items()} == {
        "nested": "[axis0*axis1, _] of (8, 2)",
        "vector": "[axis1*axis0] of (8)",
        "by_hand": "[axis0:cuts(2), _] of (7, dim1)",
    }


@pytest.mark.parametrize(
    "data", [b"", b'{"parallel_layout_item": {}}', b"\x1a\x05\x0a", b"\x1a\x03\x0a\x01\xff"]
)
def test_a_broken_protobuf_file_is_named(tmp_path, data):
    (tmp_path / "s.ckpt").write_bytes(data)
    with pytest.raises(RedistError, match=r"s\.ckpt: this is not a whole protobuf strategy file"):
        read_strategy_file(tmp_path / "s.ckpt")


def test_the_command_takes_shapes_from_the_other_file_or_a_checkpoint(tmp_path, capsys):
    def plans(source, target, *flags):
        assert (
            main(
                [
                    "plan-strategies",
                    str(SAMPLES / source),
                    str(SAMPLES / target),
                    "--verify",
                    "--json",
                    *flags,
                ]
            )
            == 0
        )
        return capsys.readouterr()

    expected, layouts = plans("optimizer.json", "merged.json"), read_strategy_file(SAMPLES / "merged.json")
    save_file({name: np.zeros(layout.shape) for name, layout in layouts.items()}, tmp_path / "w.safetensors")
    assert plans("optimizer.ckpt", "merged.json") == expected
    assert plans("optimizer.ckpt", "stages", "--shapes", str(tmp_path)) == expected
    unsized = plans("optimizer.ckpt", "merged.ckpt")
    assert "give --shapes" in unsized.err and '"dim0"' in unsized.out


@pytest.fixture
def two_files(write):
    training = {
        "w": item([4, 2], [0, -1], [64, 64], 2, 4),
        "b": item([8], [-1], [64]),
        "m": item([8], [0], [8]),
    }
    serving = {"w": item([4], [-1, 0], [64, 64]), "b": item([8], [-1], [64])}
    return write(training, "training.json"), write(serving, "serving.json")


def test_the_command_saves_a_right_plan_for_each_shared_parameter(two_files, capsys):
    assert main(["plan-strategies", *two_files, "--json", "--dtype", "float32"]) == 0
    out, err = capsys.readouterr()
    plans = [Plan.from_dict(json.loads(line)) for line in out.splitlines()]
    assert [(plan.name, plan.dtype) for plan in plans] == [("w", "float32"), ("b", "float32")]
    for plan in plans:
        plan.verify()
        assert [plan.source, plan.target] == [read_strategy_file(path)[plan.name] for path in two_files]
    assert "training.json: m\n" in err


def test_the_command_prints_a_row_for_each_parameter_and_a_total(two_files, capsys):
    assert main(["plan-strategies", *two_files, "--verify"]) == 0
    header, weight, bias, total, *_, last = map(str.split, capsys.readouterr().out.splitlines())
    assert (header[0], weight[0], bias[-2:]) == ("parameter", "w", ["no", "steps"])
    assert total[:5] == ["all", *weight[1:5]]
    assert last[-1] == "verified."


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"v": item([2], [0], [8])}, "share no parameter"),
        ({"w": item([2], [0], [4])}, "w: the source's shape"),
    ],
)
def test_the_command_refuses_files_of_two_models(write, capsys, other, message):
    assert main(["plan-strategies", write({"w": item([2], [0], [8])}), write(other, "other.json")]) == 2
    assert message in capsys.readouterr().err
