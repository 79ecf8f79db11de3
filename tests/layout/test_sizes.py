import json
import string

import pytest
import sympy

import redist
from redist import Layout, Mesh, Plan, RedistError
from redist.cli import main

MESH = Mesh({"x": 2})


def whole(*shape):
    return Layout(MESH, shape, [None] * len(shape))


@pytest.mark.parametrize("size", ["a/0", "0/0", "a/(b - b)", "1/(a/0)", "0/((a + 1)*(a - 1) - a*a + 1)"])
def test_a_division_by_zero_is_named(size):
    with pytest.raises(RedistError, match="divides by zero"):
        whole(size)


@pytest.mark.parametrize(
    "size",
    [
        *(sympy.Symbol("a") * constant for constant in (sympy.zoo, sympy.oo, sympy.pi, sympy.I)),
        sympy.nan,
        "-".join("*".join([f"{name}**4"] * 19) for name in "ab"),
        "+".join(map("*".join, zip(string.ascii_lowercase, string.ascii_uppercase))),
        "((9**64)**64)**64",
    ],
    ids=range(8),
)
def test_other_constants_and_sizes_that_are_slow_to_factor_are_refused(size):
    with pytest.raises(RedistError, match="as a size"):
        whole(size)


@pytest.mark.parametrize("size", ["a**4*a", "(a*a + 1)*(a*a + 1)", "zoo/2", "+".join(string.ascii_lowercase)])
def test_a_size_that_is_taken_loads_again(size):
    hints = dict.fromkeys(map(str, whole(size).shape[0].free_symbols), 2)
    plan = redist.plan(whole(size), whole(size), hints=hints)
    assert Plan.from_dict(json.loads(json.dumps(plan.to_dict()))).source == whole(size)


def test_shapes_are_compared_without_multiplying_them_out():
    sizes = [f"a{n} + b{n} + c{n} + d{n}" for n in range(14)]
    with pytest.raises(RedistError, match="must be layouts of one tensor"):
        redist.plan(whole(*sizes), whole(*sizes[1:]))
    redist.plan(whole("2*a + 2", "b"), whole("a*b + b", 2)).verify()


def test_cuts_in_segments_count_from_the_start_of_the_dimension():
    with pytest.raises(RedistError, match=r"each segment \(0..4, 4..10\), counted from the start of the dim"):
        Layout.parse("x:segments(4, 6):cuts(1, 2) of (10) on x=2")
    pieces = Layout.parse("x:segments(4, 6):cuts(1, 6) of (10) on x=2").pieces(0)
    assert [piece.box for piece in pieces] == [(slice(0, 1),), (slice(4, 6),)]


def test_an_exchange_that_changes_the_number_of_elements_is_wrong(tmp_path, capsys):
    record = redist.plan(Layout(MESH, (6,), ["x"]), whole(6)).to_dict()
    box = {"from": 0, "to": 1, "start": [0], "shape": [1]}
    step = {"op": "exchange", "senders": [], "transfers": [box], "result": record["target"] | {"shape": [3]}}
    (tmp_path / "plan.json").write_text(json.dumps(record | {"steps": [step]}))
    assert main(["verify", str(tmp_path / "plan.json")]) == 1
    assert "the shape (6,) cannot become (3,)" in capsys.readouterr().out
