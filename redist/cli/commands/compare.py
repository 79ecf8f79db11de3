"""`redist compare`: whether two checkpoints hold the same tensors."""

from __future__ import annotations

import argparse
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="say whether two checkpoints hold the same tensors, whatever their formats and cuts",
        epilog="The status is 0 if they do, 1 if they do not, and 2 if one cannot be read.",
    )
    parser.add_argument("a", metavar="A", help="a checkpoint's folder, or its one file")
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument("--source-strategy", metavar="PATH", help="MindSpore's strategy for A")
    parser.add_argument("--target-strategy", metavar="PATH", help="MindSpore's strategy for B")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from redist.checkpoint import compare

    found = compare(
        args.a, args.b, source_strategy=args.source_strategy, target_strategy=args.target_strategy
    )
    print(found)
    return 0 if found else 1
