import pytest

import redist
from redist import Layout, Mesh


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("a, b", "b, a", ["concat [_, b]", "permute [b, _]", "split [b, a]"]),
        ("a, _", "_, a", ["permute [_, a]"]),
        ("_, _", "a, b", ["split [a, b]"]),
        ("a, _", "_, b", ["split [a, b]", "concat [_, b]"]),
        ("a*b, _", "a, b", ["permute [a, b]"]),
        ("a*b, _", "b, _", ["concat [a, _]", "concat [_, _]", "split [b, _]"]),
        ("a, _ sum(b)", "a, b", ["all_reduce [a, _]", "split [a, b]"]),
        ("_, _ sum(a, b)", "_, _ mean(a)", ["all_reduce [_, _] sum(a)", "scale [_, _] mean(a)"]),
        ("a, b", "a, b", []),
    ],
)
def test_the_rules(source, target, expected):
    ends = (Layout.parse(text, mesh=Mesh({"a": 2, "b": 4}), shape=(8, 8)) for text in (source, target))
    plan = redist.greedy_plan(*ends)
    assert [f"{step.op} {str(step.result).split(' of ')[0]}" for step in plan.steps] == expected
    plan.verify()


def test_two_meshes_are_refined_rather_than_gathered():
    plan = redist.greedy_plan(Layout.parse("x of (8) on x=8"), Layout.parse("a of (8) on a=4, b=2"))
    assert [(step.op, step.groups.tolist()) for step in plan.steps] == [
        ("concat", [[0, 1], [2, 3], [4, 5], [6, 7]])
    ]
