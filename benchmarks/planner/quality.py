"""Modelled time of redist's plans and the peers', all checked and priced by the yardstick."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import redist
from benchmarks import yardstick
from benchmarks.planner import DATA, corpus, print_table
from redist.plans.problems import problem_from_dict

SETTINGS = [("all", "auto"), ("all", None), ("portable", "auto"), ("portable", None), ("mindspore", None)]
COLUMNS = ["best peer", "mindspore", "dtensor", "dtensor_mincost", "xla", "over floor"]
COUNTS = ["losses", "lean losses", "losses to mindspore", "worst peak"]


def record_peers(folder, mindspore_python):
    """Replace the recorded plans of each peer that is installed with those that it makes now."""
    here = {name: importlib.util.find_spec(name) and sys.executable for name in ("torch", "jax")}
    for peer, python, *words in (
        ("dtensor", here["torch"]),
        ("xla", here["jax"]),
        ("mindspore", mindspore_python, "peers"),
    ):
        print(
            f"{peer}: {'planning live' if python else 'not installed; using its recorded plans'}", flush=True
        )
        if python:
            script = DATA.parent / "recorders" / f"record_{peer}.py"
            subprocess.run([python, script, *words], env=os.environ | {"DATA": str(folder)}, check=True)


def report(mindspore_python, *, live):
    problems = [problem_from_dict(record) for record in corpus()]
    rows = [["ops", "memory_limit", *COLUMNS, "over own floor", *COUNTS, "unfinished searches"]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(DATA, Path(scratch, "data"))
        if live:
            record_peers(folder, mindspore_python)
        for ops, limit in SETTINGS:
            options = {"cluster": "reference", "ops": ops, "memory_limit": limit}
            plans = {p.name: redist.plan(p.source, p.target, dtype=p.dtype, **options) for p in problems}
            saved = {name: plan.to_dict() for name, plan in plans.items()}
            measured = yardstick.measure(saved, folder, ops)
            summary = yardstick.summarize(measured)
            own = geometric_mean(plan.cost.seconds / plan.floor for plan in plans.values() if plan.floor)
            ratios = [f"{ratio:.3f}" for ratio in (*map(summary.get, COLUMNS), own)]
            unfinished = sum(not plan.complete for plan in plans.values())
            rows.append([ops, limit, *ratios, *(f"{summary[key]:g}" for key in COUNTS), unfinished])
            if (ops, limit) == SETTINGS[0]:
                remarks = remarks_on(measured, plans)
    print_table("Plan quality (modelled)", rows)
    print("", *remarks, sep="\n")


def remarks_on(measured, plans):
    models = [row for row in measured if row["suite"] == "models"]
    ties = sum(abs(min(row["peers"].values()) - row["ours"]) <= 0.01 * row["ours"] for row in models)
    floors = geometric_mean(plans[row["name"]].floor / row["floor"] for row in measured if row["floor"])
    return [
        f"The default plan is within 1% of the best peer on {ties} of the {len(models)} model transitions.",
        f"redist's own floor is {floors:.3f} times the yardstick's, where that has one.",
    ]
