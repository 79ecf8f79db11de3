import random
from types import SimpleNamespace

import numpy as np
import pytest

from redist import Layout, RedistError
from redist.mindspore import to_layout
from tests.mindspore import oracle

# What MindSpore's Layout((2, 2, 2), ("dp", "sp", "mp"), ranks)(("mp", "dp"), "None").to_dict() holds.
FIELDS = {
    "device_matrix": (2, 2, 2),
    "tensor_map": ((0, 2), -1),
    "interleaved_parallel": False,
    "alias_name": ("dp", "sp", "mp"),
    "rank_list": list(range(8, 16)),
}


def test_each_rank_holds_what_mindspores_notation_says():
    rng = random.Random(0)
    for _ in range(100):
        triple, _, dev_list = oracle.random_problem(rng, nested=True, scattered=True)
        layout = to_layout(triple, dev_list=dev_list)
        whole = np.arange(np.prod(layout.shape)).reshape(layout.shape)
        held = {rank: whole[layout.pieces(rank)[0].box] for rank in dev_list}
        assert oracle.same_shards(held, oracle.shards(triple, dev_list))


@pytest.mark.parametrize("form", [FIELDS, SimpleNamespace(to_dict=lambda: FIELDS)])
def test_a_layout_object_keeps_its_names_and_ranks(form):
    assert to_layout(form, shape=(8, 3)) == Layout.parse(
        "mp*dp, _ of (8, 3) on dp=2, sp=2, mp=2 ranks(8..15)"
    )


def test_a_strategy_puts_its_copies_last():
    assert to_layout((2, 4), shape=(8, 8)) == to_layout(([2, 4], [1, 0], [8, 8]))
    assert to_layout((2, 1), shape=(8, 8), dev_list=range(8)) == to_layout(([2, 1, 4], [2, 1], [8, 8]))


def uncalled():
    raise ValueError("no tensor map")


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ((2, 4), {}, "give it as shape="),
        (FIELDS, {}, "give it as shape="),
        ((2, 4), {"shape": (8,)}, "one count for each dimension"),
        ((2, 4), {"shape": (8, 6)}, "does not divide"),
        ((2, 4), {"shape": (8, 8), "dev_list": range(12)}, "makes 8 shards"),
        (([2], [0], [8]), {"shape": (8,)}, "a shape of its own"),
        (FIELDS | {"alias_name": ("a", "a", "b")}, {"shape": (8, 3)}, "its own name"),
        ({"dev_matrix": [2]}, {"shape": (8,)}, "'device_matrix' is missing"),
        (SimpleNamespace(to_dict=uncalled), {"shape": (8,)}, "call it first"),
        ("dp", {}, "must be a list"),
    ],
)
def test_bad_input_is_named(form, options, message):
    with pytest.raises(RedistError, match=message):
        to_layout(form, **options)
