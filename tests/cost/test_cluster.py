"""Prices against the yardstick, against sums done by hand, and against the floor."""

import dataclasses
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

import redist
from benchmarks import yardstick
from redist.cost import GroupTraffic, PairTraffic, collective_traffic, load_cluster, pair_traffic
from redist.cost.profiles import NAMES, cluster_from_dict
from tests.problems import any_problem, ends, even_problem

KINDS = {
    "concat": "all_gather",
    "permute": "all_to_all",
    "all_reduce": "all_reduce",
    "reduce_scatter": "reduce_scatter",
}
SEEDS = st.integers(0, 2**32)
LARGE = [[16, 4], [4, 4, 4], [8, 8], [2, 16, 2], [8, 9], [12, 6], [8, 18], [16, 32], [8, 8, 8], [2, 256]]


def cluster(inner=(), outer=(), **options):
    """Nodes of 8 at 100 GB/s on a network of 10 GB/s."""
    node = {"name": "node", "size": 8, "bandwidth": 100e9, "latency": 10e-6, "per_peer": 1e-6}
    network = {"name": "network", "bandwidth": 10e9, "latency": 20e-6, "per_peer": 3e-6}
    return cluster_from_dict(
        {"name": "test", "levels": [node | dict(inner), network | dict(outer)], **options}
    )


def microseconds(model, op, nbytes, *spread):
    return load_cluster(model).seconds(GroupTraffic(op, nbytes, (spread,))) * 1e6


@given(SEEDS, st.sampled_from(list(KINDS)))
def test_reference_prices_any_groups_as_the_yardstick_does(seed, op):
    rng, reference = random.Random(seed), load_cluster("reference")
    members, count, elements = rng.randint(1, 20), rng.randint(1, 6), 4 ** rng.randint(0, 14)
    ranks = list(range(members * count))
    groups = np.reshape(rng.choice([ranks, rng.sample(ranks, len(ranks))]), (count, members))
    step = {"kind": KINDS[op], "groups": groups.tolist(), "in_elements": elements, "out_elements": elements}
    seconds = reference.seconds(collective_traffic(op, groups, 2 * elements, reference.domains))
    assert seconds == pytest.approx(yardstick.seconds(step, 2), rel=1e-12)


@given(SEEDS)
def test_reference_prices_any_messages_as_the_yardstick_does(seed):
    rng, reference = random.Random(seed), load_cluster("reference")
    top = rng.choice([4, 30])
    sends = [
        (rng.randrange(top), rng.randrange(top), rng.randint(1, 10**8)) for _ in range(rng.randint(1, 60))
    ]
    seconds = reference.seconds(pair_traffic(*np.transpose(sends), reference.domains))
    assert seconds == pytest.approx(yardstick.seconds({"kind": "exchange", "sends": sends}, 1), rel=1e-12)


def test_gathers_pool_the_nics_and_all_to_all_does_not():
    ring = cluster(algorithm="ring")
    # 16 ranks: 14 hops inside nodes and one across; 15/16 of the buffer passes through 8 NICs.
    assert microseconds(ring, "concat", 16e6, 8, 16) == pytest.approx(20 + 14 + 3 + 15e6 / 80e3)
    assert microseconds(ring, "permute", 16e6, 8, 16) == pytest.approx(20 + 15 * 3 + 8e6 / 10e3)
    # A hierarchy sends only the other node's half across.
    assert microseconds(cluster(), "concat", 16e6, 2, 4) == pytest.approx(20 + 3 * 3 + 8e6 / 20e3)
    assert microseconds(ring, "concat", 16e6, 2, 4) == pytest.approx(20 + 2 + 3 + 12e6 / 20e3)


def test_direct_collectives_pool_nothing_and_an_all_reduce_is_two_of_them():
    model, one_step = cluster(algorithm="direct"), 20 + 15 * 3 + 8e6 / 10e3
    assert microseconds(model, "concat", 16e6, 8, 16) == pytest.approx(one_step)
    assert microseconds(model, "all_reduce", 16e6, 8, 16) == pytest.approx(2 * one_step)


def test_all_reduce_takes_a_tree_when_small_and_a_ring_when_large():
    model = cluster(algorithm="ring", tree=0.5)
    # 16 nodes: a chain of 7 hops and 4 doublings, up and down; each round after the first starts anew.
    assert microseconds(model, "all_reduce", 1e-9, 8, 128) == pytest.approx(20 + 2 * (7 + 4 * 3) + 3 * 10)
    ring = 20 + 2 * (112 + 15 * 3) + 2 * 127e7 / 80e3
    assert microseconds(model, "all_reduce", 128e7, 8, 128) == pytest.approx(ring)


def test_a_switch_that_reduces_speeds_up_large_groups_only():
    model = cluster({"in_switch": 0.9}, algorithm="ring", tree=0.5)
    assert microseconds(model, "all_reduce", 8e8, 8, 8) == pytest.approx(10 + 14 + 9e8 / 90e3)
    assert microseconds(model, "all_reduce", 8e8, 2, 2) == pytest.approx(10 + 2 + 8e8 / 100e3)
    assert microseconds(model, "reduce_scatter", 8e8, 8, 8) == pytest.approx(10 + 7 + 7e8 / 100e3)


def test_the_eager_protocol_wins_until_its_bandwidth_tells():
    model = cluster({"eager_share": 0.25, "bulk_factor": 4})
    assert microseconds(model, "concat", 8e4, 8, 8) == pytest.approx(10 + 7 + 7e4 / 25e3)
    assert microseconds(model, "concat", 8e6, 8, 8) == pytest.approx(10 + 28 + 7e6 / 100e3)


def test_efficiencies_and_the_limit_of_one_peer():
    model = cluster(outer={"peer_share": 0.5}, efficiency={"direct": 0.8, "reduce_scatter": 0.1})
    assert model.seconds(PairTraffic((0, 1e6), 1)) * 1e6 == pytest.approx(20 + 3 + 1e6 / 4e3)
    assert model.seconds(PairTraffic((0, 1e6), 2)) * 1e6 == pytest.approx(20 + 6 + 1e6 / 8e3)
    assert microseconds(model, "concat", 2e6, 1, 2) == pytest.approx(20 + 3 + 1e6 / 10e3)
    assert microseconds(model, "reduce_scatter", 2e6, 1, 2) == pytest.approx(20 + 3 + 1e6 / 1e3)


@pytest.mark.parametrize("members", [2, 4, 8])
@pytest.mark.parametrize("op", ["concat", "permute"])
def test_pairwise_wiring_gives_each_peer_one_link(op, members):
    model = cluster({"wiring": "pairwise", "bandwidth": 70e9})
    expected = 10 + members - 1 + 8e6 / members / 10e3
    assert microseconds(model, op, 8e6, members, members) == pytest.approx(expected)


def test_torus_axes():
    def wire(op, *spread):
        """Seconds for 90 GB, which one axis carries in a second."""
        return (
            microseconds("tpu-v5e", op, 180e9, *spread) - microseconds("tpu-v5e", op, 90e9, *spread)
        ) / 1e6

    assert wire("concat", 16, 16, 16) == pytest.approx(15 / 16)
    assert wire("concat", 1, 16, 16) == pytest.approx(15 / 16)
    assert wire("concat", 16, 256, 256) == pytest.approx(255 / 256 / 2)  # both axes at once
    assert wire("concat", 4, 4, 4) == pytest.approx(3 / 4 * 2)  # a line, not a ring
    assert wire("permute", 16, 16, 16) == pytest.approx(15 / 16 * 4)  # four hops on average
    assert wire("permute", 16, 256, 256) == pytest.approx(255 / 256 * 4)


@pytest.mark.parametrize("name", NAMES)
def test_only_traffic_costs_and_more_costs_more(name):
    model = load_cluster(name)
    levels = len(model.levels)
    assert model.seconds(None) == model.seconds(PairTraffic((0,) * levels, 0)) == 0
    for op in KINDS:
        assert model.seconds(GroupTraffic(op, 100, ((1,) * levels,))) == 0
        for members in (2, 8, 96, 1024):
            unit = collective_traffic(op, np.arange(members)[None], 0, model.domains)
            times = [model.seconds(unit._replace(nbytes=nbytes)) for nbytes in [0, *8 ** np.arange(12)]]
            assert times[0] == 0 and np.all(np.diff(times) > 0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rows", [8, 2**15])
def test_simple_moves_take_their_named_collective(name, rows):
    mesh = redist.Mesh({"x": 8})
    source = redist.Layout(mesh, (rows, 1024), ["x", None])
    for tensor_map, op in (([None, None], "concat"), ([None, "x"], "permute")):
        plan = redist.plan(source, redist.Layout(mesh, source.shape, tensor_map), cluster=name)
        assert "exchange" not in [step.op for step in plan.steps] and op in [step.op for step in plan.steps]


def check_floor(problem, model):
    source, target = ends(problem)
    options = {"dtype": problem["dtype"], "cluster": model}
    for plan in (
        redist.plan(source, target, memory_limit=None, **options),
        redist.greedy_plan(source, target, **options),
    ):
        assert plan.floor <= plan.cost.seconds * (1 + 1e-9)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=int(os.environ.get("REDIST_CASES", 200)) // 16)
@given(SEEDS)
def test_no_plan_beats_the_floor(name, seed):
    check_floor(any_problem(seed), name)
    check_floor(even_problem(seed, LARGE, 2, (1, 64, 1024)), name)


@pytest.mark.parametrize("wiring", ["torus", "pairwise"])
def test_a_rank_alone_in_its_domain_gets_no_more_than_the_bandwidth(wiring):
    levels = [{"name": "x", "size": 4}, {"name": "y", "size": 8, "wiring": wiring}, {"name": "network"}]
    model = cluster_from_dict(
        {"name": "test", "levels": [n | {"bandwidth": 1e9, "latency": 0} for n in levels]}
    )
    assert microseconds(model, "concat", 5e3, 1, 5, 5) == pytest.approx(4)


def random_cluster(rng):
    levels, size = [], 1
    for number in range(rng.randint(1, 4)):
        size *= rng.choice([2, 3, 4, 8, 16])
        level = {
            "name": str(number),
            "size": size,
            "wiring": rng.choice(["switch", "pairwise", "torus", "torus"]),
        }
        level |= {"bandwidth": 10 ** rng.uniform(9, 11), "latency": rng.choice([0, 1e-6, 3e-5])}
        level |= {"per_peer": rng.choice([0, 1e-6, 1e-6, 1e-5]), "in_switch": rng.choice([0.1, 1])}
        levels.append(level | rng.choice([{}, {"eager_share": 0.5, "bulk_factor": 2}]))
    del levels[-1]["size"], levels[-1]["wiring"]
    options = {"algorithm": rng.choice(["ring", "hierarchical", "direct"]), "tree": rng.choice([0.5, 1])}
    return cluster_from_dict({"name": "random", "levels": levels, **options})


@settings(max_examples=int(os.environ.get("REDIST_CASES", 200)) // 4)
@given(SEEDS, st.sampled_from(list(KINDS)))
def test_no_collective_beats_the_floor_on_any_profile(seed, op):
    rng = random.Random(seed)
    mesh = redist.Mesh({axis: rng.choice([1, 2, 3, 4, 8, 16]) for axis in "abc"})
    axes, shape = (
        rng.choice(["a", "b", "c", "ab", "ac", "bc", "abc"]),
        (mesh.size * rng.choice([1, 512]),) * 2,
    )
    whole, rows, columns = (
        redist.Layout(mesh, shape, m) for m in ([None, None], [[*axes], None], [None, [*axes]])
    )
    pending = redist.Layout(mesh, shape, [None, None], unreduced=[*axes])
    source = pending if "reduce" in op else rows
    target = {"permute": columns, "reduce_scatter": rows}.get(op, whole)
    plan = redist.plan(source, target, cluster=random_cluster(rng), ops="portable")
    assert plan.floor <= plan.cost.seconds * (1 + 1e-9)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("op", [*KINDS, "exchange"])
def test_formulas_equal_numbers(name, op):
    model = load_cluster(name)
    nbytes, near, far, bandwidth, latency = sympy.symbols("n near far b a", positive=True)
    first = model.levels[0]
    levels = (dataclasses.replace(first, bandwidth=bandwidth, latency=latency), *model.levels[1:])

    def traffic(nbytes, near, far):
        if op == "exchange":
            return PairTraffic((nbytes, *[nbytes / near] * (len(levels) - 1)), far)
        return GroupTraffic(op, nbytes, ((*[near] * (len(levels) - 1), near * far),))

    formula = dataclasses.replace(model, levels=levels).seconds(
        traffic(nbytes, near, far), maximum=sympy.Max, minimum=sympy.Min
    )
    evaluate = sympy.lambdify([nbytes, near, far, bandwidth, latency], formula, "math")
    for values in (100, 2, 2), (10**6, 4, 20), (10**10, 4, 3):
        assert evaluate(*values, first.bandwidth, first.latency) == pytest.approx(
            model.seconds(traffic(*values))
        )


def test_a_cluster_is_a_value_in_every_process():
    h100 = load_cluster("h100")
    assert not callable(h100) and h100 != load_cluster("a100")
    with pytest.raises(AttributeError):
        h100.name = "other"
    hash(h100)
    program = (
        "import pickle, sys; from redist.cost import load_cluster;"
        "assert pickle.load(sys.stdin.buffer) in {load_cluster('h100')}"
    )
    environment = os.environ | {"PYTHONHASHSEED": "4711"}
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(h100), env=environment, check=True)
