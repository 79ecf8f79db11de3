import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from redist import hlo
from redist.errors import RedistError
from redist.layout import Layout, Mesh
from tests.hlo import xla

XY = Mesh({"x": 2, "y": 4})


def placement(layout):
    return {rank: ([p.box for p in layout.pieces(rank)], layout.term(rank)) for rank in layout.mesh.ranks}


def by_xla(sharding, shape, devices=8):
    placed = xla.placement(sharding, shape, devices).items()
    return {d: ([box] * all(side.stop > side.start for side in box), term) for d, (box, term) in placed}


@pytest.mark.parametrize("shape", [(8, 16), (5, 7)])
@pytest.mark.parametrize(
    "sharding",
    [
        "{replicated}",
        "{unreduced}",
        "{devices=[2,4]0,1,2,3,7,6,5,4}",
        "{devices=[4,2]<=[2,4]T(1,0)}",
        "{devices=[2,4]<=[2,2,2]T(2,0,1)}",
        "{devices=[2,3]<=[2,3]T(1,0)}",
        "{devices=[2,1,4]<=[8] last_tile_dim_replicate}",
        "{devices=[1,2,2,2]<=[4,2]T(1,0) last_tile_dims={replicated, unreduced}}",
        '{devices=[8,1]<=[8] metadata={op_name="a}"}}',
        "{devices=[8,1]<=[8] shard_as 1}",
        "{mesh['x'=2,'y'=4], [{'x'}, {}], unreduced={'y'}}",
        "{mesh['x'=2,'y'=4] [{'y':(2)2, 'x'}, {'y':(1)2, ?}]}",
        "{mesh['x'=2,'y'=4], device_ids=(7,6,5,4,3,2,1,0), [{'y'}, {}], replicated={'x'}}",
        "{mesh['x'=2,'y'=4], device_ids=([4,2]T(1,0)), [{'y'}, {'x'}]}",
        "{mesh['x'=2,'y'=4], replicated}",
        "{mesh['x'=2,'y'=4], unreduced}",
        "{mesh[], replicated}",
    ],
)
def test_each_spelling_means_what_it_means_to_xla(sharding, shape):
    assert placement(hlo.to_layout(sharding, shape, mesh=8)) == by_xla(sharding, shape)


@pytest.mark.parametrize(
    "sharding",
    ["{maximal device=5}", "{maximal_mesh[device_id=5]}", "#sdy.sharding<mesh<[], device_ids=[5]>, []>"],
)
def test_one_device_holds_everything(sharding):
    layout = hlo.to_layout(sharding, (4, 4))
    assert (layout.mesh.ranks, layout.local_shape(5)) == ((5,), (4, 4))
    assert sharding in [hlo.to_sharding(layout, form=form) for form in ("iota", "mesh", "shardy")]


@pytest.mark.parametrize("name", [name for name in xla.NAMES if "gspmd" not in name])
def test_shardy_agrees_with_the_grid_that_jax_prints_beside_it(name):
    text = xla.sample(name, "before")
    mesh = re.search(r"#sdy\.mesh<.*?>", text)[0]
    both = [row for row in hlo.parse(text).instructions() if "sharding" in row.attributes]
    both = [row for row in both if row.frontend("xla.sdy.sharding")]
    assert both
    for row in both:
        layout = hlo.to_layout(row.frontend("xla.sdy.sharding"), row.shape.dims, mesh=mesh)
        assert placement(layout) == by_xla(row.attributes["sharding"], row.shape.dims)


def test_sub_axes_are_cut_out_and_joined_again():
    text = '#sdy.sharding<mesh<["x"=2, "y"=8]>, [{"y":(2)4}, {"x"}], unreduced=max{"y":(1)2}>'
    layout = hlo.to_layout(text.replace("(2)4}", "(2)4, ?}p1"), (8, 8))
    assert [layout.pieces(rank)[0].box[0].start for rank in range(8)] == [0, 2, 4, 6] * 2
    assert ([layout.term(rank) for rank in range(8)], layout.reduce) == ([0] * 4 + [1] * 4, "max")
    assert hlo.to_sharding(layout, form="shardy") == text


@st.composite
def layouts(draw):
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    names, count = list("xyz"[: len(sizes)]), math.prod(sizes)
    mesh = Mesh(dict(zip(names, sizes)), draw(st.none() | st.permutations(range(count))))
    shape = draw(st.lists(st.integers(1, 13), max_size=3))
    roles = {name: draw(st.integers(-2, len(shape) - 1)) for name in draw(st.permutations(names))}
    axes = [[name for name in roles if roles[name] == role] for role in range(-1, len(shape))]
    return Layout(mesh, shape, axes[1:], unreduced=axes[0])


def families(placed):
    """The boxes, and which devices share a term: the numbering of the terms means nothing."""
    terms = {frozenset(d for d in placed if placed[d][1] == term) for _, term in placed.values()}
    return {device: boxes for device, (boxes, _) in placed.items()}, terms


@given(layouts(), st.sampled_from(["iota", "list", "mesh", "shardy"]))
def test_every_form_keeps_a_layout(layout, form):
    text, size = hlo.to_sharding(layout, form=form), layout.mesh.size
    assert families(placement(hlo.to_layout(text, layout.shape, mesh=size))) == families(placement(layout))
    if form != "shardy":
        assert families(by_xla(text, layout.shape, size)) == families(placement(layout))


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        ("{replicated}", "pass mesh="),
        ("{devices=[2,1,2]<=[4] last_tile_dims={manual}}", "a manual sharding has no layout"),
        ("{unknown}", "an unknown sharding"),
        ("{devices=[2,2]0,1,2}", "does not fit 3 devices"),
        ("{devices=[2,2]0,1,2,2}", "lists 2 twice"),
        ("{devices=[4]<=[4]}", r"is for 1 dimension\(s\), not 2"),
        ("{devices=[99999999,1]<=[99999999]}", "must be from 1 to 65,536"),
        ("{devices=[2,2]<=[2,2]T(0,0)}", "each dimension once"),
        ("{{replicated}, {replicated}}", "a tuple of 2 shardings"),
        ("{mesh['x'=4], [{'z'}, {}]}", "unknown axis 'z'"),
        ("{mesh['x'=4], [{'x'}, {'x':(1)2}]}", "used twice"),
        ("{mesh['x'=4], [{'x':(1)3}, {}]}", "does not fit an axis of size 4"),
        ("{devices=[2,2]<=[4]", "check its brackets"),
        ("{tiled}", "cannot read the sharding"),
    ],
)
def test_bad_shardings_are_refused(sharding, message):
    with pytest.raises(RedistError, match=message):
        hlo.to_layout(sharding, (8, 8))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Layout(XY, (9,), ["y"], uneven="balanced"), "equal tiles"),
        (Layout(XY, (8,), ["x"], unreduced="y", reduce="max"), "cannot hold a pending max"),
        (Layout(Mesh({"x": 2}, [4, 5]), (8,), ["x"]), "from 0 without gaps"),
    ],
)
def test_layouts_that_xla_cannot_say_are_refused(layout, message):
    with pytest.raises(RedistError, match=message):
        hlo.to_sharding(layout)
