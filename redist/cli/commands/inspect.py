"""`redist inspect`: a checkpoint in, the list of its tensors out."""

from __future__ import annotations

import argparse
import json
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="list the tensors of a checkpoint in any format")
    parser.add_argument("path", metavar="PATH", help="a checkpoint's folder, or its one file")
    parser.add_argument("--source-strategy", metavar="PATH", help="MindSpore's strategy for it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from redist.checkpoint import inspect

    found = inspect(args.path, source_strategy=args.source_strategy)
    print(json.dumps(found.to_dict()) if args.json else found)
    return 0
