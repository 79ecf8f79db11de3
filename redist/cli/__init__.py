"""The `redist` command. Each module of `commands` adds one subcommand."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

from redist.base.text import printable
from redist.cli import commands
from redist.cli.output import Output
from redist.errors import RedistError, WrongPlanError


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 for success, 1 for a wrong plan and 2 for bad input, whether or not the output is read."""
    parser = argparse.ArgumentParser(
        prog="redist", description="Plan, price and verify how sharded tensors change layout."
    )
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(subcommands)
    with redirect_stdout(Output(sys.stdout)), redirect_stderr(Output(sys.stderr)):
        try:
            try:
                args = parser.parse_args(argv)
                return int(args.run(args))
            finally:
                sys.stdout.flush()
        except (RedistError, OSError) as error:
            print(f"redist: {printable(error)}", file=sys.stderr)
            return 1 if isinstance(error, WrongPlanError) else 2
