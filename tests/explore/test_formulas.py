import dataclasses
import itertools
from importlib import resources

import numpy as np
import pytest
import sympy

import redist
from redist import Layout, Mesh, RedistError
from redist.explore import crossovers, formula
from tests import oracle
from tests.problems import any_problem, ends, even_problem

CLUSTERS = sorted(
    f.name[:-5] for f in resources.files("redist.cost_models").iterdir() if f.name.endswith(".toml")
)
LARGE = [[4, 8], [8, 4], [2, 16], [2, 2, 8], [16, 2]]


def pair(source, target, shape, **axes):
    return [Layout.parse(text, mesh=Mesh(axes), shape=shape) for text in (source, target)]


def assert_equals_cost(found, plan, **changes):
    values = {symbol: changes.get(symbol.name, value) for symbol, value in found.values.items()}
    assert float(found.seconds.xreplace(values)) == pytest.approx(plan.cost.seconds, rel=1e-9, abs=0)
    assert found.bytes.xreplace(values) == plan.cost.bytes


def test_a_gather_in_one_node_has_the_textbook_formula():
    plan = redist.greedy_plan(*pair("x,_", "_,_", (64, 32), x=4), dtype="float32", cluster="reference")
    found = formula(plan, axes=True)
    d0, d1, x, latency, bandwidth, per_peer = sympy.symbols(
        "d0 d1 x node_latency node_bandwidth node_per_peer"
    )
    assert (found.bytes - 4 * d0 * d1 * (x - 1)).expand() == 0
    wanted = latency + per_peer * (x - 1) + 4 * d0 * d1 * (x - 1) / x / bandwidth
    assert (found.dominant().seconds - wanted).simplify() == 0
    assert set(found.conditions) == {x > 1, x < 8}


@pytest.mark.parametrize("seed", range(45))
def test_formulas_equal_the_numeric_cost_and_the_simulators_count(seed):
    problem = any_problem(seed)
    plan = redist.plan(*ends(problem), dtype=problem["dtype"], cluster=CLUSTERS[seed % len(CLUSTERS)])
    found = formula(plan)
    assert_equals_cost(found, plan)
    assert_equals_cost(found.dominant(), plan)
    assert_equals_cost(found.in_terms_of(), plan)
    moved = redist.simulate(plan, oracle.make_shards(problem)[1]).bytes_moved
    assert found.bytes.xreplace(found.values) == moved


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize(
    "texts", [("dp,_ sum(tp)", "_,tp"), ("dp*tp,_", "_,dp*tp"), ("dp,tp", "tp,dp"), ("_,_ sum(dp,tp)", "_,_")]
)
def test_a_dynamic_plans_formula_holds_at_other_sizes_and_links(texts, cluster):
    plan = redist.plan(*pair(*texts, ("seq", 1024), dp=16, tp=8), cluster=cluster, hints={"seq": 4096})
    found = formula(plan)
    for seq in (128, 2**13, 2**22):
        assert_equals_cost(found, plan.bind(seq=seq), seq=seq)
    *inner, last = plan.cluster.levels
    slow = dataclasses.replace(last, bandwidth=last.bandwidth / 7, latency=last.latency * 3)
    changes = {f"{last.name}_bandwidth": slow.bandwidth, f"{last.name}_latency": slow.latency}
    assert_equals_cost(
        found, plan.priced_on(dataclasses.replace(plan.cluster, levels=(*inner, slow))), **changes
    )


def test_only_evenly_cut_dimensions_of_a_fixed_plan_are_symbols():
    def gather(shape):
        return redist.greedy_plan(*pair("x,_", "_,_", shape, x=4))

    found = formula(gather((10, 6)))
    assert found.bytes.free_symbols == {sympy.Symbol("d1")}
    assert_equals_cost(found, gather((10, 1001)), d1=1001)


@pytest.mark.parametrize("seed", range(27))
def test_formulas_in_axes_equal_the_numeric_cost(seed):
    source, target = ends(even_problem(seed, LARGE, scales=(32, 64)))
    plan = redist.plan(source, target, ops="mindspore", cluster=CLUSTERS[seed % len(CLUSTERS)])
    found = formula(redist.Plan.from_dict(plan.to_dict()), axes=True)
    assert_equals_cost(found, plan)
    assert all(condition.xreplace(found.values) for condition in found.conditions)


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("texts", [("dp,_ sum(tp)", "_,tp"), ("dp,tp", "_,_"), ("dp,_", "_,dp")])
@pytest.mark.parametrize("start", [(4, 8), (256, 2), (2, 256)])
def test_a_formula_in_axes_holds_on_each_mesh_that_meets_its_conditions(texts, start, cluster):
    def on(dp, tp):
        return redist.greedy_plan(*pair(*texts, (4096, 4096), dp=dp, tp=tp), cluster=cluster)

    try:
        found = formula(on(*start), axes=True)
    except RedistError as error:
        assert "nest" in str(error) and any(size & (size - 1) for size in on(*start).cluster.domains)
        return
    checked = []
    for dp, tp in itertools.product((2, 4, 16, 256, 512), (2, 4, 8, 256, 512)):
        if dp * tp <= 2048 and all(condition.subs({"dp": dp, "tp": tp}) for condition in found.conditions):
            assert_equals_cost(found, on(dp, tp), dp=dp, tp=tp)
            checked.append((dp, tp))
    assert start in checked


def test_an_axis_and_a_size_may_share_a_name():
    plan = redist.greedy_plan(*pair("seq", "_", ("seq",), seq=4))
    assert formula(plan, axes=True).bytes == sympy.factor("2*seq*(seq_ - 1)")


def test_what_has_no_formula_is_refused_with_the_cause():
    source, target = pair("x", "_", (10,), x=4)
    with pytest.raises(RedistError, match="unevenly"):
        formula(redist.greedy_plan(source, target), axes=True)
    elsewhere = Layout(Mesh({"x": 4}, range(4, 8)), (10,), ["x"])
    with pytest.raises(RedistError, match="leave out axes=True"):
        formula(redist.plan(source, elsewhere), axes=True)
    with pytest.raises(RedistError, match="priced_on"):
        formula(redist.plan(source, target, cluster=lambda step, dtype: 1.0))
    with pytest.raises(RedistError, match="did you mean 'node_latency'"):
        formula(redist.plan(source, target, cluster="reference")).in_terms_of("node_latncy")
    with pytest.raises(RedistError, match=r"must be a redist\.Plan"):
        formula(source)


def test_a_crossover_worked_by_hand():
    """On the reference cluster, 32 ranks gather with 20 + 31/2 us of start-up, and 8 with 10 + 7/2."""
    wide = redist.greedy_plan(*pair("x", "_", ("n",), x=32), dtype="uint8", cluster="reference")
    slow = dataclasses.replace(wide.cluster.levels[0], bandwidth=1e9)
    narrow = redist.greedy_plan(*pair("x", "_", ("n",), x=8), dtype="uint8").priced_on(
        dataclasses.replace(wide.cluster, levels=(slow, wide.cluster.levels[1]))
    )
    (crossover,) = crossovers(narrow, wide, "n")
    assert crossover.at == pytest.approx(22e-6 / (7 / 8 / 1e9 - max(7 / 8 / 400e9, 3 / 32 / 50e9)))
    assert crossover.faster is wide
    assert crossovers(wide, narrow, sympy.Symbol("n")) == [crossover]
    assert crossovers(wide, wide, "n") == []


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("texts", [("dp*tp,_", "_,dp*tp"), ("_,_ sum(dp,tp)", "_,_"), ("dp,tp", "tp,dp")])
def test_crossovers_agree_with_pricing_each_size(texts, cluster):
    source, target = pair(*texts, ("n", 128), dp=16, tp=8)
    plans = [redist.plan(source, target, cluster=cluster, hints={"n": n}) for n in (128, 2**26)]
    found = crossovers(*plans, "n")
    sizes = 128 * 2 ** np.arange(0, 24, 2)
    gaps = {n: np.diff([plan.bind(n=n).cost.seconds for plan in plans])[0] for n in sizes.tolist()}
    signs = [(n, gap > 0) for n, gap in gaps.items() if abs(gap) > 1e-9 * plans[0].bind(n=n).cost.seconds]
    for (low, before), (high, after) in itertools.pairwise(signs):
        between = [crossover for crossover in found if low < crossover.at < high]
        assert len(between) % 2 == (before != after)
        assert not between or between[-1].faster is plans[0 if after else 1]


def test_a_crossover_in_bandwidth():
    """A gather of 2**24 bytes inside a node, against one between two nodes that no node link slows."""
    inside, across = (
        redist.greedy_plan(
            *(Layout(Mesh({"x": 2}, ranks), (2**24,), [axis]) for axis in ("x", None)),
            dtype="uint8",
            cluster="reference",
        )
        for ranks in ([0, 1], [0, 8])
    )
    (crossover,) = crossovers(inside, across, "node_bandwidth")
    assert crossover.at == pytest.approx(2**23 / (10e-6 + 2**23 / 50e9))
    assert crossover.faster is inside
