"""`redist verify`: proves and prices saved plans."""

from __future__ import annotations

import argparse
import json
from typing import Any

from redist.base.files import read_records
from redist.base.text import printable, seconds_text, table
from redist.cli.progress import with_progress
from redist.cost import Cluster, load_cluster
from redist.errors import RedistError, WrongPlanError, located
from redist.model import ModelPlan
from redist.plans import Plan


def register(commands: Any) -> None:
    parser = commands.add_parser("verify", help="prove saved plans right, and price them")
    parser.add_argument("plans", metavar="PLANS", help="a JSON or JSON Lines file")
    parser.add_argument("--json", action="store_true", help="print one verdict a line")
    parser.add_argument("--cluster", metavar="NAME|FILE", help="default: the one saved with each plan")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    cluster = None if args.cluster is None else load_cluster(args.cluster)
    records = list(read_records(args.plans))
    if not records:
        raise RedistError(f"{args.plans}: the file holds no plan")
    verdicts = [_verdict(place, record, cluster) for place, record in with_progress(records, "plan")]
    wrong = [verdict for verdict in verdicts if not verdict["ok"]]
    if args.json:
        print(*map(json.dumps, verdicts), sep="\n")
    else:
        rows = [
            [v["name"] or f"#{number}", *(["ok", seconds_text(v["seconds"])] if v["ok"] else ["WRONG", ""])]
            for number, v in enumerate(verdicts, 1)
        ]
        print(table([["plan", "verdict", "modelled time"], *rows], right=[2]), end="\n\n")
        for verdict in wrong:
            print(printable(verdict["error"]))
        print(f"{len(verdicts) - len(wrong)} right, {len(wrong)} wrong.")
    return 1 if wrong else 0


def _verdict(place: str, record: Any, cluster: Cluster | None) -> dict[str, Any]:
    kind = ModelPlan if isinstance(record, dict) and "groups" in record else Plan
    try:
        with located(place):
            plan = kind.from_dict(record)
            plan.verify()
    except WrongPlanError as error:
        fault = {"error": str(error), "step": error.step, "rank": error.rank}
        return {"name": record.get("name"), "ok": False, "seconds": None} | fault
    plan = plan if cluster is None else plan.priced_on(cluster)
    return {"name": record.get("name"), "ok": True, "seconds": plan.cost.seconds}
