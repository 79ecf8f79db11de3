"""The planner against its peers. Run `python -m benchmarks.planner` from the project's root."""

import json
from pathlib import Path

from benchmarks import yardstick

DATA = Path(__file__).parent.parent / "data"


def corpus():
    files = (DATA / "corpus" / f"{suite}.jsonl" for suite in yardstick.SUITES)
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def print_table(title, rows):
    print(f"\n## {title}\n")
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(map(str, row)), "|", flush=True)
