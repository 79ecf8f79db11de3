import itertools

import pytest

from redist import RedistError
from redist.mindspore import RedistributionOperatorInfer

SWAP = (([2, 4], [1, 0], [8, 8]), [0, 1], range(8))


def inferred(layout, out_map, dev_list, *, init=None, **options):
    inferer = RedistributionOperatorInfer(**options)
    inferer.init(layout, out_map, dev_list, **init or {})
    inferer.infer_redistribution_operator()
    return inferer


def test_the_three_lists():
    inferer = inferred(([2, 4], [-1, 1, 0], [3, 8, 8]), [-1, 0, 1], range(8), alltoall=True, rank=5)
    assert inferer.operator_list == [
        (("ConcatByAxis", [1, 1, 2]), [3, 4, 2]),
        (("PermuteByAxis", [4, 1, 2, 0, 4]), [3, 8, 2]),
        (("SplitByAxis", [2, 2, 1]), [3, 2, 8]),
    ]
    assert inferer.operator_vector == [
        ("AllGather", {"group": [1, 5]}),
        ("Split", {"axis": 0, "output_num": 2}),
        ("Concat", {"axis": 1}),
        ("AlltoAll", {"split_count": 4, "split_dim": 1, "concat_dim": 2, "group": [4, 5, 6, 7]}),
        ("StridedSlice", {"begin": [0, 0, 4], "end": [3, 2, 8], "strides": [1, 1, 1]}),
    ]
    assert inferer.output_info_vector == [(False, 0), (True, 2), (False, 0), (False, 0), (False, 0)]


@pytest.mark.parametrize("alltoall", [False, True])
def test_replaying_the_list_gives_the_output_map(alltoall):
    maps = sorted(set(itertools.permutations([0, 1, 2, -1, -1, -1], 3)))
    for first, second in itertools.product(maps, maps):
        inferer, now = inferred(([2, 2, 2], first, [2, 2, 2]), second, range(8), alltoall=alltoall), [*first]
        for (name, args), shape in inferer.operator_list:
            assert shape == [2 if axis < 0 else 1 for axis in now]
            if name == "SplitByAxis":
                assert now[args[1]] == -1 and args[2] not in now
                now[args[1]] = args[2]
            elif name == "ConcatByAxis":
                assert now[args[0]] == args[1]
                now[args[0]] = -1
            else:
                assert alltoall and (now[args[1]], now[args[2]]) == (-1, args[3])
                now[args[1]], now[args[2]] = args[3], -1
        assert tuple(now) == second


def test_axes_of_size_one_are_dropped_and_the_others_renumbered():
    inferer = inferred(([4, 1, 2], [2, 1], [8, 8]), [1, 0], range(8))
    assert [operator for operator, _ in inferer.operator_list] == [
        ("SplitByAxis", [2, 1, 0]),
        ("ConcatByAxis", [0, 1, 4]),
    ]


def test_without_constructing_every_entry_has_the_first_slice_shape():
    inferer = inferred(*SWAP, construct_op_flag=False)
    assert inferer.operator_list == [(operator, [4, 2]) for operator, _ in inferred(*SWAP).operator_list]
    assert inferer.operator_vector == inferer.output_info_vector == []


def test_the_cost_model_switch_changes_no_operator():
    inferer = inferred(*SWAP, init={"is_cost_model": True})
    assert inferer.is_cost_model
    assert inferer.operator_vector == inferred(*SWAP).operator_vector


def test_the_virtual_rank_replaces_the_process_rank_until_unset():
    inferer = RedistributionOperatorInfer(rank=9)
    for virtual_rank, group in ((4, [4, 1]), (-1, [7, 9])):
        inferer.set_virtual_rank(virtual_rank)
        inferer.init(([2, 2], [0], [4]), [-1], [7, 9, 4, 1])
        inferer.infer_redistribution_operator()
        assert inferer.operator_vector == [("AllGather", {"group": group})]


def test_a_reshape_with_several_dynamic_axes():
    inferer = RedistributionOperatorInfer(rank=6)
    inferer.init(([2, 4], [0, -1, 1], [-1, -1, 8]), [1, 0], range(8), is_dynamic_shape=True)
    inferer.merge_partial_to_full_for_reshape_has_multi_dynamic_axis()
    assert inferer.operator_list == [
        (("ConcatByAxis", [0, 0, 4]), [-1, -1, 4]),
        (("ConcatByAxis", [2, 1, 2]), [-1, -1, 4]),
    ]
    with pytest.raises(RedistError, match="out_tensor_map: tensor_map has 2 entries"):
        inferer.infer_redistribution_operator()
    with pytest.raises(RedistError, match="dynamic shape has no cost"):
        inferer.compute_cost()

    inferer.init(([2, 4], [1, 0], [-1, -1]), [1, 0], range(8), is_dynamic_shape=True)
    inferer.segment_full_shape_to_partial()
    assert [op for op, _ in inferer.operator_list] == [("SplitByAxis", [2, 0, 1]), ("SplitByAxis", [4, 1, 0])]
    assert inferer.operator_vector == [
        ("Split", {"axis": 0, "output_num": 2, "index": 1}),
        ("Split", {"axis": 1, "output_num": 4, "index": 2}),
    ]


def test_segmenting_slices_the_whole_tensor():
    inferer = RedistributionOperatorInfer(rank=3)
    inferer.init(([4], [0], [8]), [0], range(4))
    inferer.segment_full_shape_to_partial()
    assert inferer.operator_vector == [("StridedSlice", {"begin": [6], "end": [8], "strides": [1]})]


@pytest.mark.parametrize(
    ("layout", "out_map", "message"),
    [
        (([2, 4], [], []), [], "is empty"),
        (([2, 4], [1, 0], [8, 8]), [0], "out_tensor_map: tensor_map has 1 entries"),
        (([2, 4], [1, 0], [6, 8]), [0, 1], "out_tensor_map: dimension 0 of size 6"),
        (([2, 4], [1, 0], [-1, 8]), [0, 1], "is_dynamic_shape=True"),
        (([2, 4], [[1, 0], -1], [8, 8]), [0, 1], "one axis to a dimension"),
    ],
)
def test_bad_input_is_named(layout, out_map, message):
    with pytest.raises(RedistError, match=message):
        RedistributionOperatorInfer().init(layout, out_map, range(8))


def test_inferring_needs_a_layout_and_a_rank_in_it():
    with pytest.raises(RedistError, match="call init first"):
        RedistributionOperatorInfer().infer_redistribution_operator()
    with pytest.raises(RedistError, match="rank 8 is not in dev_list"):
        inferred(*SWAP, rank=8)
