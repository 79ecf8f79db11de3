"""`redist plan-strategies`: two MindSpore strategy files in, a plan for each parameter out."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from redist.base.dtypes import dtype_name
from redist.base.text import bytes_text, printable, seconds_text, table
from redist.cli.progress import with_progress
from redist.cost import load_cluster
from redist.errors import RedistError, located
from redist.ops import OPERATOR_SETS
from redist.planner import checked_limit, plan
from redist.plans import Plan, changed_plan, report


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "plan-strategies", help="plan each parameter's change between two MindSpore strategy files"
    )
    parser.add_argument("source", metavar="SOURCE", help="a JSON strategy file")
    parser.add_argument("target", metavar="TARGET", help="another, of the same model")
    parser.add_argument("--dtype", default="bfloat16", help="of the parameters; default: bfloat16")
    parser.add_argument("--verify", action="store_true", help="prove each plan right")
    parser.add_argument("--json", action="store_true", help="print one saved plan a line")
    parser.add_argument("--cluster", default="h100", metavar="NAME|FILE", help="default: h100")
    parser.add_argument("--ops", default="all", choices=OPERATOR_SETS, help="the operator set; default: all")
    parser.add_argument("--memory-limit", default="auto", metavar="SIZE|auto|none", help="the largest tile")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from redist.mindspore import read_strategy_file

    cluster, dtype = load_cluster(args.cluster), dtype_name(args.dtype)
    with located("--memory-limit"):
        limit = checked_limit(args.memory_limit)
    sources, targets = read_strategy_file(args.source), read_strategy_file(args.target)
    names = [name for name in sources if name in targets]
    if not names:
        raise RedistError(f"{args.source} and {args.target} share no parameter; give two files of one model")
    for path, layouts, others in ((args.source, sources, targets), (args.target, targets, sources)):
        if alone := [name for name in layouts if name not in others]:
            print(printable(f"redist: not planned, as only in {path}: {', '.join(alone)}"), file=sys.stderr)
    plans = []
    for name in with_progress(names, "parameter"):
        with located(name):
            found = plan(
                sources[name], targets[name], dtype=dtype, cluster=cluster, ops=args.ops, memory_limit=limit
            )
            if args.verify:
                found.verify()
        plans.append(changed_plan(found, name=name))
    if args.json:
        for found in plans:
            print(json.dumps(found.to_dict()))
    else:
        print(_summary(plans))
        print(printable(f"Times are modelled on {cluster.name}, for {dtype}, one parameter after another."))
        if args.verify:
            print("Every plan is verified.")
    return 0


def _summary(plans: Sequence[Plan]) -> str:
    def figures(some: Sequence[Plan]) -> list[str]:
        costs = [found.cost for found in some]
        seconds, sent = sum(cost.seconds for cost in costs), sum(cost.bytes for cost in costs)
        return [seconds_text(seconds), bytes_text(sent), bytes_text(max(cost.tile_bytes for cost in costs))]

    rows = [["parameter", "time", "sent", "tile", "steps"]]
    for found in plans:
        steps = report.steps_text(found)
        rows.append([found.name or "", *figures([found]), steps])
    notes = [printable(f"{found.name}: {note}.") for found in plans for note in report.notes(found)]
    return "\n".join([table([*rows, ["all", *figures(plans), ""]], right=range(1, 4)), "", *notes])
