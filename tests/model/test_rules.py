import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from redist import Layout, Mesh, RedistError
from redist.cli import main
from redist.model import ModelPlan, describe_model, plan_model, read_model
from tests.problems import ROOT

STATE = {
    "h.0.w": np.zeros((4, 6), np.float32),
    "h.1.w": np.zeros((4, 6), np.float32),
    "h.10.w": np.zeros((4, 6), np.float16),
    "h.10.b": np.zeros(4, bool),
    "step[0]": np.zeros((), np.int64),
}
SOURCE = {"mesh": "dp=2", "layouts": {"step[*]": "_", "*": "dp"}}
TARGET = {"mesh": Mesh({"tp": 2}, [2, 3]), "layouts": {"*.w": "_, tp", "*": "_"}}
FILE = """
tensors = "weights"
source = { mesh = "dp=2", layouts = { "step[*]" = "_", "*" = "dp" } }
target = { mesh = "tp=2 ranks(2, 3)", layouts = { "*.w" = "_, tp", "*" = "_" } }
"""


def test_the_first_matching_rule_decides():
    stages = {"h.{0..1}.*": "dp=2", "{h.10.*, step[0]}": "dp=2 ranks(4, 5)"}
    model = describe_model(STATE, source=SOURCE | {"mesh": stages}, target=TARGET)
    assert {name: (str(source), str(target), dtype) for name, (source, target, dtype) in model.items()} == {
        "h.0.w": ("[dp, _] of (4, 6) on dp=2", "[_, tp] of (4, 6) on tp=2 ranks(2..3)", "float32"),
        "h.1.w": ("[dp, _] of (4, 6) on dp=2", "[_, tp] of (4, 6) on tp=2 ranks(2..3)", "float32"),
        "h.10.w": (
            "[dp, _] of (4, 6) on dp=2 ranks(4..5)",
            "[_, tp] of (4, 6) on tp=2 ranks(2..3)",
            "float16",
        ),
        "h.10.b": ("[dp] of (4) on dp=2 ranks(4..5)", "[_] of (4) on tp=2 ranks(2..3)", "bool"),
        "step[0]": ("[] of () on dp=2 ranks(4..5)", "[] of () on tp=2 ranks(2..3)", "int64"),
    }


def test_a_table_of_shapes_and_rules_with_their_own_mesh():
    table, side = {"{q,k}.{9..10}": [8], "n": {"shape": [8], "dtype": "int8"}}, {"layouts": {"*": "x on x=2"}}
    model = describe_model(table, source=side, target=side, dtype="float16")
    halves = Layout(Mesh({"x": 2}), (8,), ["x"])
    expected = dict.fromkeys(["q.9", "q.10", "k.9", "k.10"], "float16") | {"n": "int8"}
    assert model == {name: (halves, halves, dtype) for name, dtype in expected.items()}


@pytest.fixture
def checkpoint(tmp_path):
    (folder := tmp_path / "weights").mkdir()
    files = {name: f"{number % 2}.safetensors" for number, name in enumerate(STATE)}
    for file in set(files.values()):
        save_file(
            {name: STATE[name] for name in STATE if files[name] == file}, folder / file, {"format": "np"}
        )
    (folder / "index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def test_shapes_from_safetensors_headers(checkpoint):
    expected = describe_model(STATE, source=SOURCE, target=TARGET)
    for file in checkpoint.glob("*.safetensors"):
        data = file.read_bytes()
        file.write_bytes(data[: 8 + int.from_bytes(data[:8], "little")])
    for path in (checkpoint, str(checkpoint / "index.json")):
        assert describe_model(path, source=SOURCE, target=TARGET) == expected
    save_file(STATE, checkpoint / "all.safetensors")
    assert describe_model(checkpoint / "all.safetensors", source=SOURCE, target=TARGET) == expected
    with pytest.raises(RedistError, match="listed twice"):
        describe_model(checkpoint, source=SOURCE, target=TARGET)
    (checkpoint / "index.json").rename(checkpoint / "model.safetensors.index.json")
    assert describe_model(checkpoint, source=SOURCE, target=TARGET) == expected


@pytest.mark.parametrize(
    "data", [b"", b"version https://git-lfs", b"\x09" + bytes(7) + b'{"a":', b"\x01" + bytes(7) + b"1"]
)
def test_a_broken_checkpoint_is_named(checkpoint, data):
    (checkpoint / "1.safetensors").write_bytes(data)
    with pytest.raises(RedistError, match=r"1\.safetensors: the file has no whole safetensors header"):
        describe_model(checkpoint, source=SOURCE, target=TARGET)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"layouts": {"*.w": "_"}}, "target: layouts: no rule covers 'h.10.b' and 1 more"),
        ({"mesh": {"h.*": "tp=2"}}, r"target: mesh: no rule covers 'step\[0\]'"),
        ({"layouts": {"*.W": "tp", "*": "_"}}, r"'\*.W' is the first match of no tensor"),
        ({"layouts": {"*": "_", "*.w": "tp"}}, r"'\*.w' is the first match of no tensor"),
        ({"layouts": {"*": "_, tp"}}, r"h.10.b, under the pattern '\*': tensor_map has 2 entries"),
        ({"layouts": {"*": "dp"}}, "unknown axis 'dp'"),
        ({"layouts": {"*": "_ of (4)"}}, "takes its shapes from the tensors"),
        ({"layouts": {"h": {"0": "_"}}}, "in quotes"),
        ({"layouts": {"{a": "_"}}, "unmatched braces"),
        ({"layouts": {"{0..n}": "_"}}, "broken range"),
        ({"layouts": {"{0..99999}{0..99999}": "_"}}, "must stand for 1 to"),
        ({"layouts": ["_"]}, "a table from patterns to layouts"),
        ({"mesh": None}, "there is no mesh"),
        ({"mesh": {"tp": 2}}, "a mesh as text"),
        ({"tensors": {"h.0.w": STATE["h.0.w"]}}, "'h.1.w' is missing from the target, as are 3 more"),
        ({"tensors": STATE | {"extra": STATE["h.0.w"]}}, "'extra' is missing from the source"),
        (
            {"tensors": STATE | {"h.0.w": STATE["h.10.w"]}},
            r"float32\[4, 6\] in the source, but float16\[4, 6\]",
        ),
        ({"tensors": STATE | {"h.0.w": [4, 6]}}, "'h.0.w' has no dtype"),
        ({"tensors": {"h": {"0": [4]}}}, "in quotes"),
        ({"tensors": "absent.safetensors"}, "cannot read the file"),
        ({"tensors": 3}, "expected a state dict"),
    ],
)
def test_bad_descriptions(target, message):
    with pytest.raises(RedistError, match=message):
        describe_model(STATE, source=SOURCE, target=TARGET | target)


def test_files_find_their_checkpoint_beside_them(checkpoint):
    record = {"tensors": "weights", "source": SOURCE, "target": TARGET | {"mesh": "tp=2 ranks(2..3)"}}
    for name, text in (("model.toml", FILE), ("model.json", json.dumps(record))):
        (checkpoint.parent / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
        assert read_model(checkpoint.parent / name) == describe_model(STATE, source=SOURCE, target=TARGET)


def test_the_command_prints_a_plan_that_loads(checkpoint, capsys):
    (path := checkpoint.parent / "model.toml").write_text(FILE)
    assert main(["plan-model", str(path), "--json", "--staging-limit", "64", "--cluster", "reference"]) == 0
    plan = ModelPlan.from_dict(json.loads(capsys.readouterr().out))
    assert plan == plan_model(read_model(path), cluster="reference", staging_limit=64)
    path.write_text(FILE.replace("}", "", 1))
    assert main(["plan-model", str(path)]) == 2
    assert "model.toml: broken TOML" in capsys.readouterr().err


def test_the_command_plans_llama(capsys):
    assert (
        main(["plan-model", str(ROOT / "examples" / "llama3_70b.toml"), "--verify", "--staging-limit=none"])
        == 0
    )
    printed = capsys.readouterr().out
    assert "483 tensors, 131.4 GiB, from 64 ranks to 32" in printed
    assert printed.endswith("Verified.\n")


def test_names_cannot_steer_the_terminal():
    side = {"mesh": "a=1", "layouts": {"*": "_"}}
    assert "\x1b" not in str(
        plan_model(describe_model({"\x1b[2J": [1]}, source=side, target=side, dtype="int8"))
    )
