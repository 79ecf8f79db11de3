"""check_function on all-reduces that are written here, join by join."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

from redist import Layout, Mesh, WrongPlanError
from redist.testing import check_function

BF16 = ml_dtypes.bfloat16
JOIN = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def check(all_reduce, dtype, terms, *, reduce="sum", elements=16):
    def function(shards):
        with np.errstate(all="ignore"):
            return dict.fromkeys(shards, all_reduce([shards[rank] for rank in range(terms)]))

    mesh = Mesh({"x": terms})
    source = Layout(mesh, (elements,), [None], unreduced="x", reduce=reduce)
    check_function(function, source, Layout(mesh, (elements,), [None]), dtype=dtype)


def through(narrow):
    return lambda values: values.astype(narrow).astype(values.dtype)


@pytest.mark.parametrize(("terms", "elements"), [(2, 1), (5, 1), (33, 16)])
@pytest.mark.parametrize(
    ("dtype", "reduce", "lossy"),
    [
        ("float32", "sum", through(BF16)),
        ("float32", "sum", np.trunc),
        ("float32", "sum", lambda values: (values.view(np.int32) & -2).view(np.float32)),
        ("float32", "max", through(np.float16)),
        ("float64", "prod", through(np.float32)),
        ("bfloat16", "sum", through(np.float16)),
        ("float16", "sum", through(BF16)),
        ("float16", "mean", through(BF16)),
        ("float8_e4m3fn", "sum", through(ml_dtypes.float8_e5m2)),
        ("complex64", "sum", lambda values: values.real.astype(values.dtype)),
        ("complex128", "sum", through(np.complex64)),
        ("int64", "sum", through(np.int8)),
        ("int64", "sum", through(np.float64)),
        ("int32", "min", through(np.float32)),
        ("uint16", "or", lambda values: values & 0x7FFF),
    ],
)
def test_one_rank_that_loses_bits_is_caught(dtype, reduce, lossy, terms, elements):
    def all_reduce(shards):
        total = functools.reduce(JOIN.get(reduce, np.add), [*shards[:-1], lossy(shards[-1])])
        return total / terms if reduce == "mean" else total

    with pytest.raises(WrongPlanError):
        check(all_reduce, dtype, terms, reduce=reduce, elements=elements)


@pytest.mark.parametrize(("terms", "elements"), [(4, 1), (11, 16)])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "bfloat16"])
def test_one_join_with_another_operator_is_caught(dtype, terms, elements):
    choices = {"bool": ["and", "or", "xor"], "bfloat16": ["sum", "prod", "max", "min"]}.get(dtype, JOIN)
    for right, wrong in itertools.permutations(choices, 2):

        def all_reduce(shards, right=right, wrong=wrong):
            return functools.reduce(JOIN[right], [JOIN[wrong](shards.pop(-1), shards.pop(1)), *shards])

        if right != "xor":
            with pytest.raises(WrongPlanError):
                check(all_reduce, dtype, terms, reduce=right, elements=elements)


def test_one_wrong_join_among_many_terms_is_caught():
    def all_reduce(shards):
        return np.sum([shards.pop(97) | shards.pop(3), *shards], 0, dtype=np.int8)

    with pytest.raises(WrongPlanError, match="as the sum of several terms"):
        check(all_reduce, "int8", 128, elements=4)


def tree(join, shards):
    half = len(shards) // 2
    return join(tree(join, shards[:half]), tree(join, shards[half:])) if half else shards[0]


@pytest.mark.parametrize("terms", [3, 7, 24])
@pytest.mark.parametrize("dtype", ["float8_e5m2", "bfloat16", "float16", "float32", "float64", "complex64"])
def test_any_order_of_reducing_passes(dtype, terms):
    rng, count = np.random.default_rng(0), np.array(terms, np.float64)

    def divided(values):
        return (values.astype(np.result_type(values.dtype, count)) / count).astype(values.dtype)

    for fold in (functools.reduce, tree):

        def shuffled(join, shards, fold=fold):
            return fold(join, [shards[rank] for rank in rng.permutation(terms)])

        for reduce, all_reduce in [
            ("sum", lambda shards: shuffled(np.add, shards)),
            ("prod", lambda shards: shuffled(np.multiply, shards)),
            ("mean", lambda shards: divided(shuffled(np.add, shards))),
            ("mean", lambda shards: shuffled(np.add, list(map(divided, shards)))),
        ]:
            check(all_reduce, dtype, terms, reduce=reduce, elements=64)


@pytest.mark.parametrize("dtype", ["float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_dtypes_without_arithmetic_are_compared_as_bytes(dtype):
    def gather(*order):
        return lambda shards: dict.fromkeys(shards, np.concatenate([shards[rank] for rank in order]))

    ends = Layout.parse("x of (600) on x=2"), Layout.parse("_ of (600) on x=2")
    check_function(gather(0, 1), *ends, dtype=dtype)
    with pytest.raises(WrongPlanError, match=r"should have \[0:300\], but has another region, \[300:600\]"):
        check_function(gather(1, 0), *ends, dtype=dtype)
