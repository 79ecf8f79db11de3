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


def interleaved(tensor_map, **more):
    names = {"alias_name": ("dp", "mp", "interleaved_parallel"), "interleaved_parallel": True}
    return {"device_matrix": (2, 4, 2), "tensor_map": tensor_map, "rank_list": list(range(16))} | names | more


@pytest.mark.parametrize("tensor_map", [((2, 0), 1), ((0, 2), 1), (0, (1, 2)), (2, -1), ((0, 1, 2), -1)])
@pytest.mark.parametrize("dev_list", [None, range(8), range(16)])
def test_an_interleaved_device_holds_what_its_virtual_ranks_do(tensor_map, dev_list):
    def elements(layout, *ranks):
        tensor = np.arange(16 * 8).reshape(16, 8)
        return {n for rank in ranks for piece in layout.pieces(rank) for n in tensor[piece.box].flat}

    real = to_layout(interleaved(tensor_map), shape=(16, 8), dev_list=dev_list)
    virtual = to_layout(((2, 4, 2), tensor_map, (16, 8)))
    assert real.mesh.ranks == tuple(range(8))
    for device in range(8):
        assert elements(real, device) == elements(virtual, 2 * device, 2 * device + 1)


def test_interleaving_that_no_layout_can_hold_is_refused():
    with pytest.raises(RedistError, match="must come first or last"):
        to_layout(interleaved(((2, 0, 1),)), shape=(16,))
    with pytest.raises(RedistError, match="give the real devices as dev_list"):
        to_layout(interleaved((2,), rank_list=list(range(1, 17))), shape=(16,))
