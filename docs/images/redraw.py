"""Redraw the pictures of layouts and plans in the docs: python docs/images/redraw.py"""

from pathlib import Path

import redist
from redist.explore import sweep
from redist.plot import plot_layout, plot_plan, plot_sweep, plot_traffic


def layouts(mesh: str, shape: str, *texts: str) -> list[redist.Layout]:
    return [redist.Layout.parse(f"{text} of {shape} on {mesh}") for text in texts]


def main() -> None:
    four = layouts("dp=2, tp=2", "(4, 8)", "[dp, tp]", "[dp, _]", "[_, dp*tp]", "[dp, _] sum(tp)")
    ends = ("[dp, _] sum(tp)", "[_, tp]")
    transpose = layouts("dp=4, tp=8", "(seq, 8192)", "[dp*tp, _]", "[_, dp*tp]")
    figures = {
        "four-devices": plot_layout(*four),
        "plan": plot_plan(redist.plan(*layouts("dp=2, tp=4", "(8192, 4096)", *ends))),
        "traffic": plot_traffic(redist.plan(*layouts("dp=4, tp=8", "(8192, 4096)", *ends))),
        "sweep": plot_sweep(sweep(*transpose, sizes={"seq": [4**power for power in range(3, 11)]})),
    }
    for name, figure in figures.items():
        figure.savefig(Path(__file__).with_name(f"{name}.png"), metadata={"Software": None})


if __name__ == "__main__":
    main()
