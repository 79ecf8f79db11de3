import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import redist
from redist import Layout, Mesh, RedistError, WrongPlanError
from redist.testing import check_function
from redist.testing.strategies import problems

MESH = Mesh({"dp": 2, "tp": 2})


def layout(text):
    return Layout.parse(text, mesh=MESH, shape=(32, 32))


def each(rule):
    return lambda shards: {rank: rule(shards, rank) for rank in shards}


def simulated(source, target, dtype):
    plan = redist.plan(source, target, dtype=dtype)
    return lambda shards: redist.simulate(plan, shards)


@settings(max_examples=80)
@given(problems())
def test_the_simulator_passes(problem):
    source, target, dtype = problem
    report = check_function(simulated(*problem), source, target, dtype=dtype)
    assert report.cost is None and report.advice == ()


@settings(max_examples=80)
@given(problems(without=["empty"]), st.randoms())
def test_one_misplaced_element_is_caught(problem, random):
    source, target, dtype = problem
    ranks = [rank for rank in target.mesh.ranks if np.prod(target.local_shape(rank)) > 1]
    assume(ranks and not target.unreduced)
    right, rank = simulated(*problem), random.choice(ranks)
    here, there = random.sample(range(np.prod(target.local_shape(rank))), 2)

    def function(shards):
        results = right(shards)
        results[rank].flat[here] = results[rank].flat[there]
        return results

    with pytest.raises(WrongPlanError, match="but has another region") as caught:
        check_function(function, source, target, dtype=dtype)
    assert caught.value.rank == rank


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "float8_e5m2", "bfloat16", "float32", "complex64", "int64"]
)
def test_the_other_region_is_named_in_any_dtype(dtype):
    own_part_first = each(lambda s, r: np.concatenate([s[r], s[r ^ 1]], 1))
    with pytest.raises(WrongPlanError) as caught:
        check_function(own_part_first, layout("[dp, tp]"), layout("[dp, _]"), dtype=dtype)
    assert str(caught.value) == "rank 1 should have [0:16, 0:16], but has another region, [0:16, 16:32]"


@pytest.mark.parametrize(
    ("source", "target", "dtype", "rule", "words"),
    [
        ("[dp, _] sum(tp)", "[dp, _]", "float32", lambda s, r: s[r], "1 is missing term 0 of [0:16, 0:32]"),
        ("[_, _] sum(tp)", "[_, _]", "int32", lambda s, r: sum(s.values()), "[0:32, 0:32] counted twice"),
        ("[_, _] prod(tp)", "[_, _]", "int8", lambda s, r: s[0] * s[1] * s[3], "0:32] counted twice"),
        ("[_, _]", "[_, _] sum(dp, tp)", "float16", lambda s, r: s[r], "counted 4 times, after the target's"),
        ("[_, _]", "[_, _] sum(tp)", "int32", lambda s, r: s[r] // 2, "the first is 2 where 3 is due"),
        ("[_, _]", "[_, _] max(tp)", "float32", lambda s, r: s[r] * (r % 2), "0.0 where -2.0 is due"),
        ("[_, _] sum(tp)", "[_, _] mean(tp)", "float32", lambda s, r: s[r], "is 1.0 where 2.0 is due"),
        ("[_, _] sum(tp)", "[_, _] sum(tp)", "float32", lambda s, r: s[r ^ r // 2], "than its copy, rank 0"),
        ("[_, _] and(tp)", "[_, _]", "bool", lambda s, r: s[0] | s[1], "is missing term 0"),
        ("[_, _] or(tp)", "[_, _]", "uint8", lambda s, r: s[0] + s[1], "as the or of several terms"),
        ("[_, _] sum(tp)", "[_, _]", "float32", lambda s, r: s[0] + s[1].T, "term 1 of [0:1, 1:2], but has"),
        ("[_, _]", "[_, _]", "int64", lambda s, r: s[r].astype(np.int32).astype(int), "use every bit"),
        ("[_, _]", "[_, _]", "float32", lambda s, r: s[r] * np.nan, "the first is nan"),
        ("[dp, _]", "[_, _]", "float32", lambda s, r: np.pad(s[r], [(0, 16), (0, 0)]), "zeros for [16:32"),
        ("[dp, _]", "[_, _]", "float32", lambda s, r: s[r], "as float32[32, 32], but has float32[16, 32]"),
        ("[_, _]", "[_, _]", "float32", lambda s, r: s[r].astype(float), "but has float64"),
        ("[_, _]", "[_, _]", "float32", lambda s, r: None, "but has nothing"),
        ("[_, _]", "[_, _] on a=3", "float32", lambda s, r: s[r], "rank 3 is outside the target's mesh"),
    ],
)  # fmt: skip
def test_a_fault_says_what_is_there_instead(source, target, dtype, rule, words):
    with pytest.raises(WrongPlanError) as caught:
        check_function(each(rule), layout(source), layout(target), dtype=dtype)
    assert words in str(caught.value)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_any_way_of_sharing_out_a_sum_passes(dtype):
    mesh = Mesh({"a": 3})
    ends = Layout(mesh, (99,), [None]), Layout(mesh, (99,), [None], unreduced="a")
    report = check_function(each(lambda s, r: (s[r] / 3).astype(s[r].dtype)), *ends, dtype=dtype)
    assert report.cheapest.cost.seconds == 0


def test_bad_input():
    with pytest.raises(RedistError, match="check a smaller tensor"):
        check_function(dict, *[layout("[_, _] of (8192, 8192)")] * 2)
    with pytest.raises(RedistError, match="must return a dict"):
        check_function(list, *[layout("[_, _]")] * 2)
    with pytest.raises(RedistError, match="pass a function"):
        check_function(*[layout("[_, _]")] * 3)
