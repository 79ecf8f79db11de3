import pytest
from hypothesis import given, settings

from redist import Mesh, RedistError
from redist.testing.strategies import layouts, meshes, problems

SIGNS = {
    "uneven": lambda s, t: len({s.local_shape(rank) for rank in s.mesh.ranks}) > 1,
    "empty": lambda s, t: 0 in s.shape,
    "unreduced": lambda s, t: s.unreduced or t.unreduced,
    "reductions": lambda s, t: s.reduce != "sum",
    "ranks": lambda s, t: s.mesh.ranks != tuple(range(s.mesh.size)),
    "meshes": lambda s, t: s.mesh != t.mesh,
    "reshape": lambda s, t: s.shape != t.shape,
    "cuts": lambda s, t: ":cuts" in f"{s}{t}",
    "align": lambda s, t: ":align" in f"{s}{t}",
    "segments": lambda s, t: ":segments" in f"{s}{t}",
}


def examples(strategy, count):
    drawn = []
    settings(max_examples=count)(given(strategy)(lambda example: drawn.append(example)))()
    return drawn


def test_every_feature_turns_up():
    drawn = examples(problems(), 600)
    assert [name for name, sign in SIGNS.items() if not any(sign(s, t) for s, t, _ in drawn)] == []
    text = " ".join(f"{source} {target}" for source, target, _ in drawn)
    for words in (
        "mean(",
        "max(",
        "min(",
        "prod(",
        "and(",
        " or(",
        "nested",
        "balanced",
        "of ()",
        "=1",
        "*",
        "/",
    ):
        assert words in text


@pytest.mark.parametrize("feature", SIGNS)
def test_a_feature_can_be_left_out(feature):
    assert not any(SIGNS[feature](s, t) for s, t, _ in examples(problems(without=[feature]), 40))


@given(meshes(max_devices=12))
def test_meshes_keep_to_the_devices_there_are(mesh):
    assert max(mesh.ranks) < 12


@given(layouts(mesh=Mesh({"dp": 2, "tp": 3}), shape=(4, 9), dtype="bool", without=["uneven"]))
def test_layouts_keep_to_what_is_given(layout):
    assert (layout.mesh.names, layout.shape) == (("dp", "tp"), (4, 9))
    assert len({layout.local_shape(rank) for rank in range(6)}) == 1
    assert not layout.unreduced or layout.reduce in ("and", "or", "max", "min")


def test_an_unknown_feature_is_refused():
    with pytest.raises(RedistError, match="did you mean 'uneven'"):
        problems(without=["unevn"])
