"""`redist audit`: the collectives of a compiled XLA program."""

from __future__ import annotations

import argparse
import gc
import json
from typing import Any

from redist.errors import located


def register(commands: Any) -> None:
    summary = "price the collectives of a compiled XLA program, and find cheaper ways"
    parser = commands.add_parser("audit", help=summary, description=summary)
    parser.add_argument("module", metavar="MODULE.hlo", help="text from lower(...).compile().as_text()")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    parser.add_argument(
        "--cluster", default="h100", metavar="NAME|FILE", help="cluster profile (default: h100)"
    )
    parser.add_argument("--replicas", type=int, metavar="N", help="for a module that does not say how many")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from redist import hlo
    from redist.cost import load_cluster

    gc.disable()  # all that is built lives to the end, so searching it for cycles only costs time
    try:
        cluster, module = load_cluster(args.cluster), hlo.load(args.module)
        with located(args.module):
            report = hlo.audit(module, cluster=cluster, replicas=args.replicas)
        print(json.dumps(report.to_dict()) if args.json else report)
    finally:
        gc.enable()
    return 0
