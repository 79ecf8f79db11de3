"""`redist calibrate`: fits a cluster profile to nccl-tests output, or to the job that runs it."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from redist.base.text import printable
from redist.errors import RedistError

_LIVE = "torchrun --nproc-per-node 8 -m redist calibrate --output my.toml"


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "calibrate",
        help="fit a cluster profile to measurements",
        description=f"Fit a cluster profile to nccl-tests output. With no LOG, measure the live job: {_LIVE}",
    )
    parser.add_argument("logs", nargs="*", metavar="LOG", help="what all_reduce_perf and its kin printed")
    parser.add_argument("--output", "-o", required=True, metavar="FILE", help="the TOML profile to write")
    parser.add_argument(
        "--base", metavar="NAME|FILE", help="the profile to start from (default: the nearest)"
    )
    parser.add_argument(
        "--ranks-per-node", type=int, metavar="N", help="default: the most on one host in a log"
    )
    parser.add_argument("--collective", metavar="NAME", help="for tables that could be of two collectives")
    parser.add_argument("--max-bytes", metavar="SIZE", help="the largest buffer to time in a live job")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from redist.calibration import fit_live, fit_logs

    output = Path(args.output)
    if output.resolve() in [Path(log).resolve() for log in args.logs] or (
        output.is_file() and output.suffix != ".toml"
    ):
        raise RedistError(
            f"{output}: that file is not a profile and would be overwritten; choose another --output"
        )
    options = {"name": output.stem, "base": args.base}
    if args.logs:
        _refuse(args, ["max_bytes"], "a live job")
        fit = fit_logs(args.logs, ranks_per_node=args.ranks_per_node, collective=args.collective, **options)
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        from redist.calibration.live import torchrun_group

        _refuse(args, ["ranks_per_node", "collective"], "logs")
        with torchrun_group() as rank:
            fit = fit_live(max_bytes=args.max_bytes, **options)
        if rank:
            return 0
    else:
        raise RedistError(f"give one or more nccl-tests logs, or measure a live job with: {_LIVE}")
    print(fit, end="\n\n")  # first, so that a bad path does not lose a measurement
    fit.save(output)
    print(printable(f"Wrote {output}; use it with --cluster {output}"))
    return 0


def _refuse(args: argparse.Namespace, options: list[str], owner: str) -> None:
    for option in options:
        if getattr(args, option) is not None:
            raise RedistError(f"--{option.replace('_', '-')} applies only to {owner}; remove it")
