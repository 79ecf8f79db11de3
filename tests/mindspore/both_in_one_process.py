"""Uses MindSpore and redist, with each solver of OR-Tools. The argument says which goes first."""

import sys
from pathlib import Path

STRATEGIES = Path(__file__).resolve().parent / "strategies"
PRODUCT = """HloModule product, num_partitions=4
ENTRY main {
  a = f32[64,64] parameter(0), sharding={devices=[4,1]<=[4]}
  b = f32[64,64] parameter(1), sharding={replicated}
  ROOT c = f32[64,64] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
"""


def use_mindspore():
    import mindspore
    from mindspore.parallel import build_searched_strategy

    assert (mindspore.Tensor([1.0, 2.0]) * 2).asnumpy().tolist() == [2, 4]
    assert "embedding" in build_searched_strategy(str(STRATEGIES / "optimizer.ckpt"))


def use_redist():
    import redist
    from redist import hlo
    from redist.mindspore import read_strategy_file

    parse = redist.Layout.parse
    source = parse("tp, _ of (50257, 768) on dp=3, tp=4")
    target = parse("_, tp of (50257, 768) on dp=2, tp=3 ranks(12..17)")
    redist.plan(source, target).verify()
    redist.plan_model({name: (source, target, "float32") for name in "abc"}).verify()
    assert hlo.partition(PRODUCT).entry.root.attributes["sharding"].startswith("{devices=[4,1]")
    assert "embedding" in read_strategy_file(STRATEGIES / "optimizer.ckpt")


def use_both():
    import mindspore

    from redist.mindspore import to_layout

    layout = mindspore.Layout((2, 4, 2), ("dp", "mp", "interleaved_parallel"))
    real = to_layout(layout(("dp", "interleaved_parallel"), "mp"), shape=(8, 8))
    assert str(real) == "[dp, mp] of (8, 8) on dp=2, mp=4"


first, second = (use_mindspore, use_redist) if sys.argv[1] == "mindspore" else (use_redist, use_mindspore)
for use in (first, second, first, use_both):
    use()
print(f"{sys.argv[1]} first: both work")
