"""Run in MindSpore's own environment: answers each problem on standard input with its planning time."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "recorders"))
import record_mindspore as peer

for line in sys.stdin:
    problem, seconds = json.loads(line), None
    if not peer.why_unsupported(problem):
        ends = (peer.expand(problem[end], problem["shape"]) for end in ("source", "target"))
        lists, seconds = peer.isolated_plan(*ends, peer.ranks_of(problem["source"]), "alltoall")
        seconds = None if None in lists.values() else seconds
    print(json.dumps(seconds), flush=True)
