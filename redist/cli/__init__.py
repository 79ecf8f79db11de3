"""The `redist` command. Each module of `commands` adds one subcommand."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence

from redist.base.text import printable
from redist.cli import commands
from redist.errors import RedistError, WrongPlanError


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 for success, 1 for a wrong plan and 2 for bad input."""
    parser = argparse.ArgumentParser(
        prog="redist", description="Plan, price and verify how sharded tensors change layout."
    )
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(subcommands)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show is no failure
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = args.run(args)
        sys.stdout.flush()
        return int(status)
    except BrokenPipeError:  # as in `redist plan ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (RedistError, OSError) as error:
        print(f"redist: {printable(error)}", file=sys.stderr)
        return 1 if isinstance(error, WrongPlanError) else 2
