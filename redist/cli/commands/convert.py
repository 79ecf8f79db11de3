"""`redist convert`: a checkpoint in one format in, a new one out."""

from __future__ import annotations

import argparse
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_INTERRUPTED = 130


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "convert",
        help="write a sharded checkpoint in another format, or with other cuts",
        epilog="example: redist convert step_1000 model --dtype bfloat16",
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a checkpoint's folder, or its one file; its format is seen from it")
    add("output", metavar="OUTPUT", help="a folder that does not exist yet")
    add(
        "--to",
        default="hf",
        metavar="FORMAT",
        help="hf (default), dcp, ranks, mindspore, mindspore-safetensors",
    )
    add("--dtype", help="cast the floating-point tensors")
    add("--only", action="append", metavar="PATTERN", help="take only these source names; may be repeated")
    add("--rules", metavar="FILE", help="a mapping that renames, joins or splits tensors")
    add("--recipe", metavar="NAME", help="a shipped mapping, such as vllm")
    add("--tp", type=int, metavar="N", help="the engine's tensor-parallel size")
    add("--expert-parallel", action="store_true", help="give the engine's ranks whole experts")
    add("--config", metavar="FILE", help="the model's config.json; default: the one in SOURCE")
    add("--source-strategy", metavar="PATH", help="MindSpore's strategy for SOURCE")
    add("--target-strategy", metavar="PATH", help="MindSpore's strategy for OUTPUT")
    add("--memory-limit", default="256MiB", metavar="SIZE", help="for tensors' bytes; default: 256MiB")
    add("--part", metavar="I/N", help="do one of N shares of the work; I may count from 0 or from 1")
    add("--dry-run", action="store_true", help="print the plan, the bytes and the disk needed")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from redist.checkpoint import convert
    from redist.checkpoint.reports import plan_text

    try:
        with _progress_bar() as progress:
            done = convert(
                **{name: value for name, value in vars(args).items() if name != "run"}, progress=progress
            )
    except KeyboardInterrupt:
        print("redist: interrupted; the same command resumes", file=sys.stderr)
        return _INTERRUPTED
    if args.dry_run:
        nearest = next(folder for folder in Path(args.output).absolute().parents if folder.exists())
        print(plan_text(done, shutil.disk_usage(nearest).free))
    else:
        print(done)
    return 0


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(total=1, bar_format="{l_bar}{bar}| {elapsed}, {remaining} left", leave=False) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show
