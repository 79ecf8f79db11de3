import pickle

import numpy as np
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st

from redist import Layout, Mesh, RedistError
from tests.oracle import holdings
from tests.problems import any_problem, ends

MESH = Mesh({"dp": 2, "tp": 2})


@pytest.mark.parametrize(
    ("rule", "sizes"), [("ceil", [3, 3, 3, 0]), ("nested", [3, 2, 2, 2]), ("balanced", [3, 2, 2, 2])]
)
def test_nine_over_two_by_two(rule, sizes):
    layout = Layout(MESH, (9,), [("dp", "tp")], uneven=rule)
    assert [layout.local_shape(rank) for rank in range(4)] == [(size,) for size in sizes]


def test_a_segment_with_fewer_heads_than_devices_is_copied():
    layout = Layout(MESH, (12,), [("dp", "tp")], segments={0: [8, (4, 2)]})
    boxes = [[piece.box[0] for piece in layout.pieces(rank)] for rank in (0, 1, 2)]
    assert boxes == [[slice(0, 2), slice(8, 10)], [slice(2, 4), slice(8, 10)], [slice(4, 6), slice(10, 12)]]


@given(st.integers(0, 2**40))
def test_pieces_make_up_the_oracles_shard(seed):
    problem = any_problem(seed)
    layout = ends(problem)[0]
    whole = np.arange(np.prod(layout.shape, dtype=int)).reshape(layout.shape)
    for rank, _, index in holdings(problem["source"], problem["shape"]):
        shard = np.full(layout.local_shape(rank), -1)
        for piece in layout.pieces(rank):
            shard[piece.local] = whole[piece.box]
        np.testing.assert_array_equal(shard, whole[index], strict=True)


@given(st.lists(st.text(min_size=1), min_size=2, max_size=2, unique=True))
def test_any_axis_name_prints_and_parses_back(names):
    layout = Layout(Mesh(dict.fromkeys(names, 2)), (4,), [names[0]], unreduced=[names[1]])
    assert Layout.parse(str(layout)) == layout and str(layout).isprintable()


@pytest.mark.parametrize(
    "text",
    [
        "[dp, _] sum(tp) of (8, 16) on dp=2, tp=4",
        "[] max(on, of) of () on on=2, of=3 ranks(4..9)",
        "[_] of (3) on _ ranks(7..7)",
        "[a*b:segments(8, 4/2):align(2), _] nested of (12, 2*n*(s + 1)) on a=2, b=2 ranks(3, 1, 0, 2)",
        "[a:cuts(1, 1)] of (5) on a=3",
    ],
)
def test_notation_is_stable(text):
    assert str(Layout.parse(text)) == text


def test_layouts_are_values():
    layout = Layout(MESH, [8, sympy.Symbol("s", positive=True)], ["dp", None], unreduced="tp")
    same = Layout(Mesh({"dp": 2, "tp": 2}, np.arange(4)), (np.int64(8), "s"), [["dp"], []], unreduced=["tp"])
    assert layout == same == pickle.loads(pickle.dumps(layout)) and hash(layout) == hash(same)
    with pytest.raises(AttributeError):
        layout.shape = (1, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Layout(MESH, (4,), ["dq"]), "unknown axis 'dq'.*dp, tp"),
        (lambda: Layout(MESH, (4, 4), ["dp", "dp"]), "'dp' is used twice"),
        (lambda: Layout(MESH, (4,), ["dp"], unreduced="dp"), "unreduced: the axis 'dp' is used twice"),
        (lambda: Layout(MESH, (4, 4), ["dp"]), "1 entries, but the shape has 2"),
        (lambda: Layout(MESH, (4,), [0]), "axis names, not numbers"),
        (lambda: Layout(MESH, (-1,), ["dp"]), "at least 0, not -1"),
        (lambda: Layout(MESH, (4.0,), ["dp"]), "whole number"),
        (lambda: Layout(MESH, ("__import__('os')",), ["dp"]), "cannot use"),
        (lambda: Layout(MESH, ("9**9**9",), ["dp"]), "cannot use"),
        (lambda: Layout(MESH, ("1/s",), ["dp"]), "cannot use"),
        (lambda: Layout(MESH, (1,) * 65, [None] * 65), "limit is 64"),
        (lambda: Layout(MESH, (2**40, 2**40), [None, None]), "limit of 2"),
        (lambda: Layout(MESH, (4,), ["dp"], reduce="avg"), "unknown reduce 'avg'"),
        (lambda: Layout(MESH, (4,), ["dp"], cuts={0: [5]}), "1 rising points from 0 to 4"),
        (lambda: Layout(MESH, (4,), ["dp"], cuts={1: [2]}), "dimension 1, which is missing"),
        (lambda: Layout(MESH, (4,), ["dp"], segments={0: [1, 2]}), "add up to 3"),
        (lambda: Layout(MESH, (6,), [("dp", "tp")], segments={0: [(6, 3)]}), "3 heads cannot be copied"),
        (lambda: Layout(MESH, (4,), ["dp"]).local_shape(4), "rank 4 is not in"),
        (lambda: Layout.parse("[dp tp] of (4) on dp=2"), "expected ',' or ']' at column 4"),
        (lambda: Layout.parse("[dp] of (4)"), "has no mesh"),
        (lambda: Mesh({"a": 2}, [1, 1]), "lists 1 twice"),
        (lambda: Mesh({"a": 2}, [1]), "each of the mesh's 2 devices"),
        (lambda: Mesh({"a": 2}, range(10**30)), "each of the mesh's 2 devices"),
        (lambda: Layout(MESH, (4,), [{"dp", "tp"}]), "not a set"),
        (lambda: Layout(MESH, ("(a+b+c+d+1)**4*(e+f+g+h+1)**4+1",), ["dp"]), "cannot use"),
        (lambda: Mesh({"a": 0}), "at least 1"),
        (lambda: Mesh({"a": 10**9}), "limit of 1,048,576"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(RedistError, match=message):
        make()
