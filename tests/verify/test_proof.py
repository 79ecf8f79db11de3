"""The verifier rejects damaged plans, and only those that really go wrong."""

import contextlib
import copy
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import redist
from redist import Layout, Plan, RedistError, WrongPlanError
from redist.layout.saved import layout_to_dict
from redist.simulator.run import run_steps
from tests.oracle import check_shards, make_shards
from tests.problems import any_problem, ends, even_problem


def by_hand(source, target, *steps):
    def record(text):
        return layout_to_dict(Layout.parse(f"{text} of (4, 4) on a=2, b=2"), (4, 4))

    listed = [{"op": op, "result": record(result), **wiring} for op, result, wiring in steps]
    problem = {"shape": [4, 4], "dtype": "float32", "source": record(source), "target": record(target)}
    return Plan.from_dict(problem | {"steps": listed})


OVER_A, OVER_B = {"groups": [[0, 2], [1, 3]]}, {"groups": [[0, 1], [2, 3]]}


def sends(*rows):
    return {"transfers": [dict(zip(("from", "to", "start", "shape"), row)) for row in rows]}


SWAP = [(1, 2, [0, 2], [2, 2]), (2, 1, [2, 0], [2, 2])]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (("a, _", "_, _"), r"with no steps.*rank 0 lacks \[2:4, 0:4\]; it has another region"),
        (("a, _", "_, _", ("concat", "_, _", OVER_B)), r"step 1 \(concat\): rank 0 gets \[0:2, 0:4\] twice"),
        (("a, b", "_, b", ("concat", "_, b", OVER_B)), r"rank 0 lacks \[2:4, 0:2\]"),
        (("a, _", "_, _", ("concat", "_, _", {"groups": [[0, 2], [1, 2]]})), "rank 2 is in 2 groups.*hang"),
        (("a, _", "_, _", ("concat", "_, _", {"groups": [[0, 2], [1, 9]]})), "rank 9 is outside"),
        (("_, _ sum(a)", "_, _"), "rank 0 is missing terms"),
        (("_, _ sum(a)", "_, _", ("all_reduce", "_, _", OVER_B)), "term 0 of .* counted twice"),
        (("_, _ sum(a)", "_, _", *[("all_reduce", "_, _", OVER_A)] * 2), "step 2.*counted twice"),
        (("_, _ sum(a, b)", "_, _", ("all_reduce", "_, _", OVER_A)), "is missing terms"),
        (("b, _ sum(a)", "b, _", ("all_reduce", "b, _", {"groups": [[0, 3], [1, 2]]})), "another region"),
        (("_, _", "_, _ sum(a)"), "counted twice"),
        (("_, _ sum(a)", "_, _ mean(a)"), "a pending sum is taken for a pending mean"),
        (("a, _", "_, _", ("fill", "_, _ or(a)", {}), ("all_reduce", "_, _", OVER_A)), "or makes no sense"),
        (("_, _ max(a)", "_, a:cuts(4)", ("all_reduce", "_, a:cuts(4)", OVER_A)), "rank 2 should have"),
        (("_, _ max(a)", "_, _ min(a)", ("scale", "_, _ min(a)", {})), "no factor"),
        (("a, _", "_, _ sum(b)", ("fill", "_, _ sum(b)", {})), "fill .* differently"),
        (
            ("a, _ sum(b)", "_, _ sum(b)", ("concat", "_, _ sum(b)", {"groups": [[0, 3], [1, 2]]})),
            "another term",
        ),
        (("a, b", "b, a", ("relocate", "b, a", {"pairs": [[1, 2]]})), r"rank 1 lacks \[2:4, 0:2\]"),
        (("a, b", "b, a", ("relocate", "b, a", {"pairs": [[1, 2], [1, 1]]})), "more than one tile"),
        (("a, b", "b, a", ("exchange", "b, a", sends(SWAP[0]))), r"rank 1 lacks \[2:4, 0:2\]"),
        (("a, b", "b, a", ("exchange", "b, a", sends(*SWAP, SWAP[0]))), r"rank 2 gets \[0:2, 2:4\] twice"),
        (
            ("a, b", "b, a", ("exchange", "b, a", sends((0, 2, [0, 2], [2, 2])))),
            r"rank 0 sends \[0:2, 2:4\], but",
        ),
    ],
)
def test_faults_are_named(plan, message):
    with pytest.raises(WrongPlanError, match=message) as caught:
        by_hand(*plan).verify()
    assert caught.value.rank is None or f"rank {caught.value.rank} " in str(caught.value)


def test_any_copy_of_a_head_may_supply_it():
    heads = "a*b:segments(4/2), _"
    by_hand(heads, "a, _").verify()
    by_hand(heads, "_, _", ("concat", "_, _", OVER_A)).verify()
    by_hand(heads, heads, ("relocate", heads, {"pairs": [[0, 1], [1, 0]]})).verify()
    plan = by_hand(heads, "a, _")
    assert redist.plan(plan.source, plan.target).steps == ()


def test_the_order_in_a_group_does_not_matter():
    plan = by_hand("a, _", "_, _", ("concat", "_, _", {"groups": [[3, 1], [2, 0]]}))
    whole = np.arange(16, dtype="float32").reshape(4, 4)
    shards = redist.simulate(plan, {rank: np.split(whole, 2)[rank // 2] for rank in range(4)})
    assert all((shard == whole).all() for shard in shards.values())


def damage(saved, rng):
    steps = saved["steps"]
    at = rng.randrange(len(steps))
    step, kind = steps[at], rng.randrange(6)
    if kind == 0:
        del steps[at]
    elif kind == 1:
        steps.insert(at, copy.deepcopy(step))
    elif kind == 2:
        rng.shuffle(step["result"]["tensor_map"])
        rng.shuffle(step["result"]["axes"])
    elif kind == 3:
        step["result"]["uneven"] = rng.choice(["ceil", "nested", "balanced"])
        step["result"]["reduce"] = rng.choice(["sum", saved["target"].get("reduce", "sum")])
    elif rows := step.get("groups") or step.get("pairs"):
        first, second = rng.choice(rows), rng.choice(rows)
        i, j = rng.randrange(len(first)), rng.randrange(len(first))
        first[i], second[j] = second[j], first[i]
    elif rows := step.get("transfers"):
        rng.choice(rows)[rng.choice(["from", "to"])] = rng.choice(rows)["from"]
    else:
        step["op"] = rng.choice(["split", "fill", "reshape", "scale"])


@settings(max_examples=400)
@given(st.integers(0, 2**40))
def test_a_damaged_plan_that_verifies_is_still_right(seed):
    rng = random.Random(seed)
    problem = rng.choice([any_problem, even_problem])(seed)
    saved = rng.choice([redist.plan, redist.greedy_plan])(*ends(problem), dtype=problem["dtype"]).to_dict()
    if not saved["steps"]:
        return
    damage(saved, rng)
    plan = None
    with contextlib.suppress(RedistError):
        loaded = Plan.from_dict(saved)
        loaded.verify()
        plan = loaded
    if plan is not None:
        whole, shards = make_shards(problem)
        check_shards(problem, whole, run_steps(plan.source, plan.steps, plan.dtype, shards))


def test_a_real_size_is_proved_without_its_memory():
    mesh = redist.Mesh({"a": 4, "b": 8, "c": 8, "d": 8, "e": 8})
    source = Layout(mesh, (2**18, 2**18), [mesh.names, None])
    plan = redist.plan(source, Layout(mesh, source.shape, [None, mesh.names[::-1]]), cluster="reference")
    plan.verify()
    saved = plan.to_dict()
    groups = next(step["groups"] for step in saved["steps"] if len(step.get("groups", ())) > 1)
    groups[0][0], groups[1][0] = groups[1][0], groups[0][0]
    with pytest.raises(WrongPlanError, match="lacks"):
        Plan.from_dict(saved).verify()
