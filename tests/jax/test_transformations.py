"""`reshard` wherever JAX's own `with_sharding_constraint` and `reshard` go, with those as the oracle."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

from redist import RedistError, hlo
from redist.jax import reshard
from tests.jax.test_reshard import AUTO, COLLECTIVE, EXPLICIT, assert_like_device_put, mesh_of, numbered

KINDS = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)


def collectives(function, *arguments):
    return re.findall(COLLECTIVE, jax.jit(function).lower(*arguments).compile().as_text())


def test_pytrees_take_one_sharding_or_a_prefix_tree():
    mesh = mesh_of(AUTO, a=2, b=2)
    rows, columns, both = (NamedSharding(mesh, spec) for spec in (P("a"), P(None, "b"), P("b", "a")))
    tree = {"w": [numbered(rows), numbered(rows, dtype=np.int32)], "none": None, "b": numbered(columns)}
    targets, sources = {"w": both, "none": None, "b": P("a")}, {"w": rows, "none": None, "b": columns}
    for result in (reshard(tree, targets), jax.jit(lambda tree: reshard(tree, targets, sources))(tree)):
        assert jax.tree.structure(result) == jax.tree.structure(tree)
        for moved, x, target in zip(jax.tree.leaves(result), jax.tree.leaves(tree), (rows, both, both)):
            assert_like_device_put(moved, x, target)
    assert {leaf.sharding for leaf in jax.tree.leaves(reshard(tree, both))} == {both}
    with pytest.raises(RedistError, match="prefix of the tree"):
        reshard(tree, {"w": both})
    with pytest.raises(RedistError, match=re.escape("x['w'][1]: expected a jax.Array")):
        reshard({"w": [tree["b"], 1.0]}, both)


@KINDS
def test_forward_mode_and_transposition(kind):
    mesh = mesh_of(kind, a=2, b=2)
    source, target = NamedSharding(mesh, P("a", "b")), NamedSharding(mesh, P(None, ("b", "a")))
    x, cotangent = numbered(source), numbered(target)

    def move(x):
        return reshard(x, target, source)

    def both(x, cotangent):
        return jax.jvp(move, (x,), (2 * x,))[1], *jax.linear_transpose(move, x)(cotangent)

    with jax.set_mesh(mesh):
        for function in (both, jax.jit(both)):
            tangent, back = function(x, cotangent)
            assert_like_device_put(tangent, 2 * x, target)
            assert_like_device_put(back, cotangent, source)
        gradient = jax.grad(lambda x: (move(x) ** 3).sum())
        np.testing.assert_array_equal(jax.jvp(gradient, (x,), (x,))[1], 6 * np.asarray(x) ** 2)


@KINDS
@pytest.mark.parametrize("manual", ["a", "b"])
def test_inside_a_shard_map_that_leaves_axes_free(kind, manual):
    mesh, free = mesh_of(kind, a=2, b=3, c=2), "b" if manual == "a" else "a"
    x = numbered(NamedSharding(mesh, P(manual, (free, "c"))))
    source = P(None, (free, "c")) if kind == AUTO else None

    def stage(x):
        return reshard(x * (1 + jax.lax.axis_index(manual)), P("c", free), source) ** 2

    function = jax.shard_map(stage, in_specs=P(manual), out_specs=P(manual), axis_names={manual})
    factor = 1 + np.arange(12)[:, None] // (12 // mesh.shape[manual])
    with jax.set_mesh(mesh):
        result, gradient = jax.jit(function)(x), jax.jit(jax.grad(lambda x: function(x).sum()))(x)
        with pytest.raises(RedistError, match=f"'{manual}' is manual"):
            wrong = jax.shard_map(
                lambda x: reshard(x, P(manual), source),
                in_specs=P(manual),
                out_specs=P(manual),
                axis_names={manual},
            )
            jax.jit(wrong)(x)
    np.testing.assert_array_equal(result, (np.asarray(x) * factor) ** 2)
    np.testing.assert_array_equal(gradient, 2 * np.asarray(x) * factor**2)
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, P((manual, "c"), free)), 2)


@KINDS
@pytest.mark.parametrize("dim", [0, 2])
def test_vmap_keeps_the_batch_on_its_axis(kind, dim):
    mesh = mesh_of(kind, dp=2, tp=4)
    before, after = (
        NamedSharding(mesh, P(*entries[:dim], "dp", *entries[dim:]))
        for entries in (["tp", None], [None, "tp"])
    )
    x = numbered(before, (8, 8, 8))
    source = NamedSharding(mesh, P("tp")) if kind == AUTO else None
    options = {"in_axes": dim, "out_axes": dim} | ({"spmd_axis_name": "dp"} if kind == AUTO else {})
    move = jax.vmap(lambda x: reshard(x, P(None, "tp"), source), **options)
    with jax.set_mesh(mesh):
        for function in (move, jax.jit(move)):
            assert_like_device_put(function(x), x, after)
        assert collectives(move, x) == ["all-to-all"]
        assert_like_device_put(jax.jit(jax.grad(lambda x: (move(x) ** 2).sum()))(x), 2 * x, before)
        with pytest.raises(RedistError, match="vmap cuts its batch along the axis 'dp'"):
            jax.vmap(lambda x: reshard(x, P("dp"), source), **options)(x)


def test_a_jit_learns_its_devices_from_the_shardings():
    mesh = mesh_of(AUTO, a=2, b=2)
    source, target = NamedSharding(mesh, P("a")), NamedSharding(mesh, P(None, "b"))
    result = jax.jit(lambda: reshard(jnp.arange(16.0).reshape(4, 4), target, source))()
    assert_like_device_put(result, jnp.arange(16.0).reshape(4, 4), target)


def test_each_call_is_the_source_of_its_own_collectives():
    mesh = mesh_of(AUTO, a=4)
    source, target = NamedSharding(mesh, P("a")), NamedSharding(mesh, P(None, "a"))

    def twice(x, y):
        x = reshard(x, target, source)
        return x, reshard(y, target, source)

    text = jax.jit(twice).lower(numbered(source), numbered(source)).compile().as_text()
    first = twice.__code__.co_firstlineno
    assert {entry.source for entry in hlo.audit(text).collectives} == {
        f"{__file__}:{first + n}" for n in (1, 2)
    }
