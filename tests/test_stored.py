"""Files as released versions wrote them. They must open whole for ever, so they are never rewritten."""

import json

import pytest

import redist
from redist.cost import load_cluster
from redist.cost.profiles import cluster_from_dict, cluster_to_dict
from tests.problems import ROOT

STORED = ROOT / "tests" / "stored"
PLANS = list(map(json.loads, (STORED / "format1-plans.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("record", PLANS, ids=lambda record: record["name"])
def test_format_1_plans(record):
    plan = redist.Plan.from_dict(record)
    plan.verify()
    assert plan.to_dict() == record
    assert plan.cost.bytes == json.loads((STORED / "format1-bytes.json").read_text())[plan.name]


def test_format_1_model_plan():
    path = STORED / "format1-model-plan.json"
    plan = redist.ModelPlan.load(path)
    plan.verify()
    assert plan.to_dict() == json.loads(path.read_text())


def test_format_1_cluster():
    cluster = load_cluster(STORED / "format1-cluster.toml")
    assert (cluster.name, cluster.domains, cluster.levels[1].bandwidth) == ("stored", (8,), 48.5e9)
    assert cluster_from_dict(cluster_to_dict(cluster)) == cluster
