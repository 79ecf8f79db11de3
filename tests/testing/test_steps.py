import contextlib
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import redist
from redist import Layout, Mesh, RedistError, WrongPlanError
from redist.ops import OPERATORS
from redist.testing import check_steps
from redist.testing.strategies import layouts, problems

MESH = Mesh({"dp": 2, "tp": 4})


def check(source, target, steps, **options):
    ends = (Layout.parse(text, mesh=MESH, shape=(4096, 4096)) for text in (source, target))
    return check_steps(*ends, steps, **options)


@pytest.mark.parametrize(
    ("source", "op", "target"),
    [
        ("[dp, tp]", "concat", "[dp, _]"),
        ("[dp, tp]", "concat", "[_, _]"),
        ("[dp*tp, _]", "concat", "[dp*x, _] on dp=2, x=2, y=2"),
        ("[dp*tp, _]", "permute", "[dp, tp]"),
        ("[dp, _]", "split", "[dp, tp]"),
        ("[dp, _] sum(tp)", "all_reduce", "[dp, _]"),
        ("[_, _] max(dp, tp)", "reduce_scatter", "[tp, dp]"),
        ("[dp*tp, _]", "relocate", "[tp*dp, _]"),
        ("[dp, tp]", "exchange", "[tp, dp]"),
        ("[dp, _]", "reshape", "[dp] of (16777216)"),
        ("[dp, _]", "fill", "[_, _] sum(dp)"),
        ("[dp, _] sum(tp)", "scale", "[dp, _] mean(tp)"),
    ],
)
def test_each_operator_finds_its_peers_from_the_layouts(source, op, target):
    report = check(source, target, [(op, target)])
    assert (report.cost.bytes == 0) == (op in ("split", "reshape", "fill", "scale"))
    assert not any("oversized" in sentence for sentence in report.advice)


@pytest.mark.parametrize(
    ("source", "target", "steps", "step", "words"),
    [
        ("[dp*tp, _]", "[tp, _]", [("concat", "[tp, _]")], 1, "rank 0 lacks [512:1024, 0:4096]"),
        ("[dp*tp, _]", "[tp, dp]", [("permute", "[tp, dp]")], 1, "another region"),
        ("[dp, _] sum(tp)", "[dp, tp]", [("split", "[dp, tp]")], 1, "missing terms"),
        (
            "[_, _] sum(dp)",
            "[_, _]",
            [("all_reduce", "[_, _]", [[0, 1], [2, 3], [4, 5], [6, 7]])],
            1,
            "twice",
        ),
        ("[dp, tp]", "[dp, _]", [("concat", "[dp, _]", [[0, 1, 2, 3]])], 1, "would hang"),
        ("[dp, tp]", "[_, _]", [("concat", "[dp, _]")], 1, "the target is not reached"),
        ("[dp, tp]", "[tp, dp]", [("concat", "[dp, _]"), ("split", "[tp, dp]")], 2, "rank 2 lacks"),
        ("[dp, _] sum(tp)", "[dp, _]", [("all_reduce", "[dp, _]")] * 2, 2, "counted twice"),
        ("[dp, _]", "[dp, _]", [("reduce_scatter", "[dp, _]")], 1, "no unreduced axis"),
    ],
)
def test_a_wrong_list_names_its_step(source, target, steps, step, words):
    with pytest.raises(WrongPlanError) as caught:
        check(source, target, steps)
    assert words in str(caught.value) and caught.value.step == step


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ("concat", "steps must be a list"),
        (("concat", "[dp, _]"), "step 1: write a step as in"),
        ([("gather", "[dp, _]")], "unknown op 'gather'"),
        ([("concat", "[pp, _]")], "unknown axis 'pp'"),
        ([("split", "[dp, tp]", [[0]])], "leave the third item out"),
        ([("concat", "[a, _] on a=3")], "list them as a third item"),
    ],
)
def test_bad_input_is_not_a_wrong_plan(steps, words):
    with pytest.raises(RedistError, match=words) as caught:
        check("[dp, tp]", "[dp, _]", steps)
    assert not isinstance(caught.value, WrongPlanError)


def test_a_dynamic_shape_is_refused():
    with pytest.raises(RedistError, match="give real sizes"):
        check("[dp] of (n)", "[_] of (n)", [("concat", "[_]")])


def test_advice_on_an_all_reduce_before_a_split():
    report = check("[dp, _] sum(tp)", "[dp, tp]", [("all_reduce", "[dp, _]"), ("split", "[dp, tp]")])
    slower, wasted = report.advice
    assert report.cost.bytes == 2 * report.cheapest.cost.bytes
    assert "(reduce_scatter)" in slower and "step 1 (all_reduce) reduces data that step 2" in wasted
    assert f"Advice: {wasted}." in str(report)


@settings(max_examples=60)
@given(problems())
def test_redists_own_plans_pass_in_every_form_without_advice(problem):
    source, target, dtype = problem
    plan = redist.plan(source, target, dtype=dtype, cluster="reference")
    assert check_steps(source, target, plan).cost == plan.cost
    for steps in (plan.steps, plan.to_dict()["steps"]):
        report = check_steps(source, target, steps, dtype=dtype, cluster="reference")
        assert (report.cost.bytes, report.advice) == (plan.cost.bytes, ())


def test_a_plan_is_held_to_the_layouts_given():
    source, other, target = (Layout(MESH, (8,), [axes]) for axes in (("dp", "tp"), ("tp", "dp"), "dp"))
    with pytest.raises(WrongPlanError, match="step 1"):
        check_steps(other, target, redist.plan(source, target))


@settings(max_examples=150)
@given(st.data(), layouts(), st.sampled_from(sorted(OPERATORS)))
def test_any_short_step_is_priced_or_called_wrong(data, source, op):
    target = data.draw(layouts(mesh=source.mesh, shape=source.shape))
    with contextlib.suppress(WrongPlanError):
        assert check_steps(source, target, [(op, target)]).cost.seconds >= 0


def test_the_kit_loads_neither_pytest_nor_hypothesis():
    code = "import sys, redist.testing; assert not {'pytest', 'hypothesis'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
