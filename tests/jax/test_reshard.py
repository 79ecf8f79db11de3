import itertools
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import redist
from redist import RedistError
from redist.jax import reshard, to_layout, to_sharding
from redist.plans.problems import problem_from_dict
from redist.testing import check_function
from redist.testing.strategies import problems

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
CORPUS = Path(__file__).parents[2] / "benchmarks/data/corpus"
COLLECTIVE = r" (all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)(?:-start)?\("


def mesh_of(kind, order=None, **axes):
    order = order or range(math.prod(axes.values()))
    devices = np.array(jax.devices())[list(order)].reshape(tuple(axes.values()))
    return Mesh(devices, tuple(axes), axis_types=kind if isinstance(kind, tuple) else (kind,) * len(axes))


def numbered(sharding, shape=(12, 12), dtype=np.float32):
    return jax.device_put(np.arange(math.prod(shape)).reshape(shape).astype(dtype), sharding)


def tiles(array):
    return {shard.device.id: np.asarray(shard.data) for shard in array.addressable_shards}


def from_tiles(shape, sharding, by_rank):
    arrays = [jax.device_put(by_rank[device.id], device) for device in sharding.mesh.devices.flat]
    return jax.make_array_from_single_device_arrays(shape, sharding, arrays)


def assert_like_device_put(result, x, target):
    expected = jax.device_put(np.asarray(x), target)
    assert (result.shape, result.dtype) == (x.shape, x.dtype)
    assert result.sharding.is_equivalent_to(target, x.ndim)
    assert {r: t.tobytes() for r, t in tiles(result).items()} == {
        r: t.tobytes() for r, t in tiles(expected).items()
    }


SPECS = [P(), P(None, "b"), P("a", "b"), P("b", "a"), P(("b", "a")), P(None, ("a", "b"))]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(SPECS, SPECS)), ids=str)
def test_pairs_on_a_mesh_match_device_put(source, target):
    mesh = mesh_of(AUTO, [4, 0, 3, 5, 2, 1], a=2, b=3)
    x, target = numbered(NamedSharding(mesh, source)), NamedSharding(mesh, target)
    result = reshard(x, target)
    assert result.sharding == target
    assert_like_device_put(result, x, target)


def check_as_black_box(source, target, dtype, **options):
    def function(shards):
        x = from_tiles(source.shape, to_sharding(source), shards)
        return tiles(reshard(x, to_sharding(target), **options))

    check_function(function, source, target, dtype=dtype)


@pytest.fixture(scope="module")
def slow_network(tmp_path_factory):
    """A cluster on which small arrays get the many-step plans of large ones."""
    path = tmp_path_factory.mktemp("cluster") / "slow.toml"
    path.write_text(
        '[[levels]]\nname = "node"\nsize = 4\nbandwidth = 1e5\nlatency = 1e-6\n'
        '[[levels]]\nname = "network"\nbandwidth = 1e4\nlatency = 1e-6\n'
    )
    return path


@settings(max_examples=30)
@given(
    problem=problems(
        dtypes=["float32", "int32", "bfloat16"],
        max_devices=12,
        without=["uneven", "reductions", "reshape", "segments"],
    )
)
def test_random_problems_pass_the_black_box_check(slow_network, problem):
    source, target, dtype = problem
    assume(set(source.mesh.ranks) == set(target.mesh.ranks))
    check_as_black_box(source, target, dtype, cluster=slow_network)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("[a*c, _] sum(b)", "[b, _] sum(a)"),
        ("[_, _] sum(a, b, c)", "[c*a, b]"),
        ("[a, b]", "[_, _] sum(a, b, c)"),
        ("[a*b*c, _]", "[_, c*b*a]"),
    ],
)
def test_steps_over_several_axes(source, target):
    mesh = redist.Mesh({"a": 3, "b": 2, "c": 2})
    ends = (redist.Layout.parse(text, mesh=mesh, shape=(12, 24)) for text in (source, target))
    check_as_black_box(*ends, "int32")


KINDS = [AUTO, EXPLICIT, (AUTO, EXPLICIT)]


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.combinations_with_replacement(KINDS, 2)), ids=str
)
def test_another_mesh_eagerly_under_jit_and_under_grad(first, second):
    source = NamedSharding(mesh_of(first, a=2, b=4), P("a", "b"))
    target = NamedSharding(mesh_of(second, c=4, d=2), P("d", "c"))
    x, cotangent = numbered(source, (8, 8)), numbered(target, (8, 8))

    def move(x):
        return reshard(x, target, source)

    def there_and_back(x, cotangent):
        result, pull_back = jax.vjp(move, x)
        return result, *pull_back(cotangent)

    for function in (there_and_back, jax.jit(there_and_back, out_shardings=(target, source))):
        result, gradient = function(x, cotangent)
        assert_like_device_put(result, x, target)
        assert_like_device_put(gradient, cotangent, source)
    ends = to_layout(source, x.shape), to_layout(target, x.shape)
    steps = redist.plan(*ends, dtype="float32", ops="portable").steps
    compiled = jax.jit(move, out_shardings=target).lower(x).compile().as_text()
    assert len(re.findall(COLLECTIVE, compiled)) == sum(step.op not in ("reshape", "split") for step in steps)


@pytest.mark.parametrize("shape", [(), (6, 6)])
def test_another_device_order_works_eagerly_only(shape):
    source = NamedSharding(mesh_of(AUTO, a=2, b=3), P(*["a", "b"][: len(shape)]))
    target = NamedSharding(mesh_of(AUTO, [5, 3, 1, 0, 2, 4], c=6), P(*[None, "c"][: len(shape)]))
    x = numbered(source, shape)
    result, pull_back = jax.vjp(lambda x: reshard(x, target), x)
    assert_like_device_put(result, x, target)
    assert_like_device_put(*pull_back(result), x, source)
    with pytest.raises(RedistError, match="reshard outside jit"):
        jax.jit(lambda x: reshard(x, target, source))(x)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_transformations_compose(kind):
    mesh = mesh_of(kind, a=2, b=2)
    source = None if kind == EXPLICIT else P("a", "b")
    x = numbered(NamedSharding(mesh, P("a", "b")), (4, 4))
    values = np.asarray(x)

    def loss(x):
        return (reshard(x, P(None, ("b", "a")), source) ** 3).sum()

    with jax.set_mesh(mesh):
        for gradient in (jax.grad(loss), jax.jit(jax.grad(loss)), jax.grad(jax.checkpoint(loss))):
            assert_like_device_put(gradient(x), 3 * values**2, x.sharding)
        np.testing.assert_array_equal(jax.grad(lambda x: jax.grad(loss)(x).sum())(x), 6 * values)
        batch = jnp.stack([x, 2 * x])
        np.testing.assert_array_equal(jax.jit(jax.vmap(jax.grad(loss)))(batch)[1], 12 * values**2)


def test_a_matmuls_pending_sum_and_its_gradient():
    mesh = mesh_of(EXPLICIT, dp=2, tp=3)
    x, w = (
        numbered(NamedSharding(mesh, P("dp", "tp")), (6, 6)),
        numbered(NamedSharding(mesh, P("tp")), (6, 6)),
    )

    def loss(move, x, w):
        product = jnp.dot(x, w, out_sharding=P("dp", unreduced={"tp"}))
        return (move(move(product, P(None, "dp", unreduced={"tp"})), P("tp", "dp")) ** 2).mean()

    with jax.set_mesh(mesh):
        ours, theirs = (
            jax.jit(jax.value_and_grad(loss, (1, 2)), static_argnums=0)(move, x, w)
            for move in (reshard, jax.reshard)
        )
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_the_gradient_of_a_reduced_array_stays_pending():
    mesh = mesh_of(EXPLICIT, a=3)
    x = numbered(NamedSharding(mesh, P(reduced={"a"})), (6,))
    result, pull_back = jax.vjp(lambda x: reshard(x, P("a")), x)
    (gradient,) = pull_back(result)
    assert gradient.sharding.spec.unreduced == {"a"}
    np.testing.assert_array_equal(sum(tiles(gradient).values()), np.arange(6))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float8_e4m3fn", "bfloat16", "float16", "complex64"])
def test_movement_keeps_every_bit(dtype):
    mesh, dtype = mesh_of(AUTO, a=2, b=2), jnp.dtype(dtype)
    bits = np.random.default_rng(0).integers(2 if dtype == "bool" else 256, size=(64, 64 * dtype.itemsize))
    x = jax.device_put(bits.astype(np.uint8).view(dtype), NamedSharding(mesh, P("a", "b")))
    for target in (NamedSharding(mesh, P("b", "a")), NamedSharding(mesh, P(None, "a"))):
        assert_like_device_put(reshard(x, target), x, target)


def largest_buffer(function, argument):
    text = jax.jit(function).lower(argument).compile().as_text()
    return max(
        math.prod(map(int, sizes.split(","))) for sizes in re.findall(r"\b[a-z]+\d+\[([\d,]+)\]", text)
    )


def test_muon_layers_never_hold_more_than_a_shard():
    records = map(json.loads, (CORPUS / "models.jsonl").read_text().splitlines())
    problem = problem_from_dict(next(r for r in records if r["name"] == "muon-layers-to-owners"))
    mesh = mesh_of(AUTO, dp=8, tp=8)
    source, target = (to_sharding(end, mesh=mesh) for end in problem[:2])
    x = jax.ShapeDtypeStruct(problem.source.shape, problem.dtype, sharding=source)
    shard = math.prod(x.shape) // 64
    assert largest_buffer(lambda x: reshard(x, target, source), x) == shard
    assert largest_buffer(lambda x: jax.lax.with_sharding_constraint(x, target), x) == 64 * shard
    small = numbered(source, (64, 16, 24))
    assert_like_device_put(reshard(small, target), small, target)


def test_bad_input_names_its_fix():
    mesh = mesh_of(AUTO, a=2, b=2)
    x, target = numbered(NamedSharding(mesh, P("a")), (4, 3)), NamedSharding(mesh, P("b"))
    for call, words in [
        (lambda: jax.jit(lambda x: reshard(x, target))(x), "pass source="),
        (lambda: reshard(np.zeros(4), target), "jax.device_put first"),
        (lambda: reshard(jnp.zeros(4), target), "x is on no mesh"),
        (lambda: reshard(x, "b"), "must be a NamedSharding or a PartitionSpec"),
        (lambda: reshard(x, P(None, "b")), "target: JAX shards only evenly"),
        (lambda: reshard(x, NamedSharding(mesh_of(AUTO, a=2), P("a"))), "different devices"),
        (lambda: reshard(x, NamedSharding(mesh_of(AUTO, range(2, 6), a=4), P("a"))), "different devices"),
        (
            lambda: jax.shard_map(lambda x: reshard(x, P()), mesh=mesh, in_specs=P(), out_specs=P())(x),
            "outside",
        ),
        (lambda: reshard(x, P(), memory_limit=8), "memory_limit"),
    ]:
        with pytest.raises(RedistError, match=words):
            call()


def test_the_example_runs():
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    script = CORPUS.parents[2] / "examples/jax_reshard.py"
    done = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, check=True
    )
    assert "matches jax.device_put: True" in done.stdout
