import jax
import numpy as np
import pytest
from hypothesis import given, settings
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from redist import Layout, RedistError
from redist.jax import to_layout, to_sharding
from redist.testing.strategies import layouts


def auto_mesh():
    return jax.sharding.Mesh(np.array(jax.devices())[[3, 1, 0, 2]].reshape(2, 2), ("a", "b"))


@settings(max_examples=60)
@given(layouts(without=["uneven", "reductions", "segments", "empty"]))
def test_a_layout_comes_back_and_means_what_jax_means(layout):
    sharding = to_sharding(layout)
    assert to_layout(sharding, layout.shape) == layout
    assert sharding.spec.unreduced == set(layout.unreduced)
    summed = sharding.update(spec=sharding.spec.update(unreduced=set()))
    for device, index in summed.devices_indices_map(layout.shape).items():
        (piece,) = layout.pieces(device.id)
        assert piece.box == tuple(slice(*side.indices(size)[:2]) for side, size in zip(index, layout.shape))


def test_a_sharding_comes_back_on_its_own_mesh():
    sharding = NamedSharding(auto_mesh(), P(("b", "a"), None))
    layout = to_layout(sharding, (8, 3))
    assert str(layout) == "[b*a, _] of (8, 3) on a=2, b=2 ranks(3, 1, 0, 2)"
    assert to_sharding(layout, mesh=auto_mesh()) == sharding


def test_an_abstract_mesh_needs_no_devices():
    sharding = NamedSharding(AbstractMesh((512, 8), ("dp", "tp")), P("tp"))
    assert str(to_layout(sharding, (8, 3))) == "[tp, _] of (8, 3) on dp=512, tp=8"


def test_cuts_that_fall_evenly_convert():
    assert to_sharding(Layout.parse("[a:align(2)] of (8) on a=2")).spec == P("a")


@pytest.mark.parametrize(
    ("text", "on_auto_mesh", "words"),
    [
        ("[a] of (5) on a=2", False, "only evenly"),
        ("[a:segments(4, 4)] of (8) on a=2", False, "contiguous blocks"),
        ("[_] max(a) of (4) on a=2", False, "no pending max"),
        ("[a] of (128) on a=128", False, "JAX has 64 devices"),
        ("[a] of (4) on a=2, b=2", True, "but the JAX mesh is"),
        ("[a] sum(b) of (4) on a=2, b=2 ranks(3, 1, 0, 2)", True, "only Explicit axes"),
    ],
)
def test_what_jax_cannot_say_is_refused(text, on_auto_mesh, words):
    with pytest.raises(RedistError, match=words):
        to_sharding(Layout.parse(text), mesh=auto_mesh() if on_auto_mesh else None)


def test_what_is_no_layout_is_refused():
    for sharding, words in [
        (NamedSharding(auto_mesh(), P(P.UNCONSTRAINED)), "UNCONSTRAINED"),
        (NamedSharding(auto_mesh(), P("a", "b")), "fewer dimensions"),
        (P("a"), "expected a jax.sharding.NamedSharding"),
    ]:
        with pytest.raises(RedistError, match=words):
            to_layout(sharding, (4,))
