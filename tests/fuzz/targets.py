"""redist's readers as functions of bytes, each with inputs to start from. Only RedistError may come out."""

import json
import tempfile
from pathlib import Path

from redist import Layout, Plan
from redist.base.files import read_records
from redist.base.text import parse_size
from redist.cost import load_cluster
from redist.cost.profiles import cluster_from_dict, cluster_to_dict
from redist.errors import RedistError
from redist.layout.notation import mesh_text, parse_mesh, parse_shape
from redist.mindspore import read_strategy_file
from redist.model import ModelPlan, read_model
from redist.plans.problems import problem_from_dict, problem_to_dict
from redist.plans.saved import PLAN_KEYS
from tests.fuzz.checkpoints import (
    ckpt,
    dcp_chunks,
    dcp_metadata,
    dtensors,
    safetensors,
    zero_model,
    zero_optimizer,
)

TESTS = Path(__file__).resolve().parents[1]
SCRATCH = tempfile.TemporaryDirectory()
MODEL = {
    "dtype": "float32",
    "tensors": {"h.{0..3}.{q,k}": [8, 4], "norm": {"shape": [8], "dtype": "int8"}},
    "source": {"mesh": {"h.{0..1}.*": "dp=2", "*": "dp=2 ranks(2, 3)"}, "layouts": {"*": "dp"}},
    "target": {"mesh": "tp=2", "layouts": {"*.q": "tp:segments(4/2, 4), _", "*": "_"}},
}
MODEL_TOML = b"""tensors = "~/weights"
source = { mesh = "dp=2", layouts = { "*" = "dp" }, tensors = { a = [0x10, 2] } }
target = { layouts = { "{a,b}" = "_, x on x=2" } }
"""


def file_of(data, other_suffix):
    path = Path(SCRATCH.name, "input.json" if data.startswith(b"{") else f"input{other_suffix}")
    path.write_bytes(data)
    return path


def check_survives(value, save, load):
    try:
        assert load(json.loads(json.dumps(save(value)))) == value
    except RedistError as error:
        raise AssertionError("what was saved does not load") from error


def notation(data):
    text = data.decode(errors="surrogateescape")
    write, read = (mesh_text, parse_mesh) if text.startswith("dp=") else (str, Layout.parse)
    check_survives(read(text), write, read)


def sizes(data):
    text = data.decode(errors="surrogateescape")
    if text.endswith("B"):
        parse_size(text)
    check_survives(parse_shape(text), lambda shape: ",".join(map(str, shape)), parse_shape)


def problems(data):
    for _, record in read_records(file_of(data, ".jsonl")):
        problem = problem_from_dict(record, PLAN_KEYS)
        check_survives(problem._replace(hints=problem.hints or None), problem_to_dict, problem_from_dict)


def plans(data, kind=Plan):
    for _, record in read_records(file_of(data, ".jsonl")):
        plan = kind.from_dict(record)
        plan.verify()
        assert 0 <= plan.cost.seconds < float("inf")
        check_survives(plan, kind.to_dict, kind.from_dict)


def model_plans(data):
    plans(data, ModelPlan)


def model_files(data):
    read_model(file_of(data, ".toml"))


def strategies(data):
    read_strategy_file(file_of(data, ".ckpt"))


def profiles(data):
    if data.startswith(b"{"):  # as inside a saved plan
        cluster = cluster_from_dict(next(read_records(file_of(data, "")))[1])
    else:
        cluster = load_cluster(file_of(data, ".toml"))
    check_survives(cluster, cluster_to_dict, cluster_from_dict)


def seeds():
    def encoded(records):
        return [json.dumps(record).encode() for record in records]

    def contents(pattern):
        return [path.read_bytes() for path in sorted(TESTS.parent.glob(pattern))]

    stored = [json.loads(line) for line in contents("tests/stored/format1-plans.jsonl")[0].splitlines()]
    bare = [{key: value for key, value in record.items() if key != "cluster"} for record in stored]
    ends = [end for record in bare for end in problem_from_dict(record, PLAN_KEYS)[:2]]
    clusters = [cluster_to_dict(load_cluster(name)) for name in ("h100", "tpu-v5p")]
    return {
        notation: [b'dp=2, "t p"=4 ranks(8..15)', *(str(end).encode() for end in ends)],
        sizes: [b"8192x4096", b"(2*batch, seq/2)", b"a**2 - b**2, (s + 1)*(s - 1)", b"1.5 GiB"],
        problems: encoded(record | {"steps": []} for record in bare),
        plans: encoded(bare),
        model_plans: contents("tests/stored/*model-plan.json"),
        model_files: [*encoded([MODEL]), MODEL_TOML, *contents("examples/llama3_70b.toml")],
        strategies: contents("tests/mindspore/strategies/*.*"),
        profiles: [*encoded(clusters), *contents("cost_models/*.toml")],
        **{
            target: [target.seed]
            for target in (ckpt, dcp_chunks, dcp_metadata, dtensors, safetensors, zero_model, zero_optimizer)
        },
    }
