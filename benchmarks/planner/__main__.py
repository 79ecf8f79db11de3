"""Reproduces the figures of docs/benchmarks.md: plan quality, planning time and scale."""

import argparse

from benchmarks.planner import quality, scale, timing, uneven

PARTS = ("quality", "uneven", "timing", "scale")

parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
parser.add_argument("--only", choices=PARTS, action="append", help="default: all parts")
parser.add_argument("--mindspore-python", metavar="PATH", help="an interpreter that has mindspore 2.10")
parser.add_argument("--recorded", action="store_true", help="take the peers' plans from data/peers")
parser.add_argument("--plot", metavar="FILE", default="docs/images/scale.png", help="default: %(default)s")
args = parser.parse_args()
parts = args.only or PARTS
if "quality" in parts:
    quality.report(args.mindspore_python, live=not args.recorded)
if "uneven" in parts:
    uneven.report()
if "timing" in parts:
    timing.report(args.mindspore_python)
if "scale" in parts:
    scale.report(args.plot)
