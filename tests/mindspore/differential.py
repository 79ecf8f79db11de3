"""Compare redist.mindspore with the real MindSpore on random problems. Exits with 1 if they disagree.

Run it from the project's root: python -m tests.mindspore.differential PYTHON_THAT_HAS_MINDSPORE
"""

import argparse
import json
import math
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from redist.mindspore import read_strategy_file, to_layout, to_programs, transform_tensor_sharding
from redist.testing import check_programs
from tests.mindspore import oracle


def ask(python, questions):
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "questions"), Path(folder, "answers")
        asked.write_bytes(pickle.dumps(questions))
        subprocess.run([python, "-m", "tests.mindspore.real_mindspore", asked, answered], check=True)
        return pickle.loads(answered.read_bytes())


def own_lists(problem, **options):
    return {rank: transform_tensor_sharding(*problem, rank, **options) for rank in problem[2]}


def report(title, outcomes):
    """Print the tally of `(case, outcome)` pairs and the first faults, and count the faults."""
    tally = Counter(outcome for _, outcome in outcomes)
    print(f"{title}: {', '.join(f'{count} {outcome}' for outcome, count in tally.most_common())}")
    for case in [case for case, outcome in outcomes if outcome == "WRONG"][:5]:
        print("   ", case)
    return tally["WRONG"]


def compare_lists(python, problems, alltoall):
    outcomes = []
    for problem, theirs in zip(problems, ask(python, [("operator_lists", *p, alltoall) for p in problems])):
        ours = own_lists(problem, alltoall=alltoall)
        if not oracle.gives_target(*problem, ours):
            outcome = "WRONG"
        elif theirs is None or None in theirs.values():
            outcome = "right where MindSpore fails"
        else:
            outcome = "identical on every rank" if ours == theirs else "WRONG"
        outcomes.append((problem, outcome))
    return report(f"lists with alltoall={alltoall}", outcomes)


def check_cheapest(python, problems):
    outcomes = [(p, oracle.gives_target(*p, own_lists(p, cheapest=True))) for p in problems]
    faults = report("cheapest, read with numpy", [(p, "right" if ok else "WRONG") for p, ok in outcomes])
    questions = [("applies_rightly", *p, own_lists(p, cheapest=True, alltoall=False)) for p in problems]
    outcomes = [(p, "right" if ok else "WRONG") for p, ok in zip(problems, ask(python, questions))]
    return faults + report("cheapest without AlltoAll, applied by MindSpore", outcomes)


def compare_prices(problems):
    """Modelled time against the better of MindSpore's two lists, with a last dimension of 4096 added."""
    ratios = []
    for *ends, dev_list in problems:
        problem = (*((matrix, [*axes, -1], [*shape, 4096]) for matrix, axes, shape in ends), dev_list)
        layouts = [to_layout(end, dev_list=dev_list) for end in problem[:2]]
        cheapest, *theirs = (
            check_programs(*layouts, to_programs(own_lists(problem, **options))).cost.seconds
            for options in ({"cheapest": True}, {"alltoall": False}, {"alltoall": True})
        )
        if min(theirs):
            ratios.append(cheapest / min(theirs))
    moving = [ratio for ratio in ratios if ratio]
    print(
        f"cheapest over MindSpore's time, on {len(ratios)} problems where MindSpore sends anything: "
        f"{len(ratios) - len(moving)} send nothing; the others' geometric mean is "
        f"{statistics.geometric_mean(moving):.2f} and their worst {max(moving):.2f}"
    )


def compare_optimizer_shards(python, rng, count):
    cases = []
    while len(cases) < count:
        (matrix, tensor_map, shape), _, _ = oracle.random_problem(rng, nested=rng.random() < 0.3)
        used = [axis for entry in tensor_map for axis in oracle.axes_of(entry)]
        spare = [axis for axis in range(len(matrix)) if axis not in used and matrix[-1 - axis] > 1]
        if spare:
            sizes = [matrix[-1 - axis] for axis in spare[: rng.randint(1, len(spare))]]
            sizes[-1] = rng.choice([d for d in range(2, sizes[-1] + 1) if sizes[-1] % d == 0])
            shape = [shape[0] * math.prod(matrix), *shape[1:]]
            step = math.prod(matrix[len(matrix) - spare[0] :])
            cases.append((matrix, tensor_map, shape, step, rng.choice([-1, math.prod(sizes)])))
    answers = ask(python, [("optimizer_layout", *case) for case in cases])
    return report("optimizer shards", [(c, optimizer_outcome(c, a)) for c, a in zip(cases, answers)])


def optimizer_outcome(case, theirs):
    keys = ("dev_matrix", "tensor_map", "tensor_shape", "opt_weight_shard_step", "opt_weight_shard_size")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "strategy.json")
        path.write_text(json.dumps({"parallel_layout_item": {"weight": dict(zip(keys, case))}}))
        ours = read_strategy_file(path)["weight"]
    if theirs is None:
        return "that MindSpore refuses"
    whole = oracle.shards(([1], [], case[2]), [0])[0]
    if math.prod(theirs[0]) == ours.mesh.size and all(
        whole[ours.pieces(rank)[0].box].ravel().tolist() == shard.ravel().tolist()
        for rank, shard in oracle.shards(theirs, ours.mesh.ranks).items()
    ):
        return "identical"
    matrix, tensor_map = case[:2]
    used = [axis for entry in tensor_map for axis in oracle.axes_of(entry) if matrix[-1 - axis] > 1]
    spare = [axis for axis in range(len(matrix)) if axis not in used and matrix[-1 - axis] > 1]
    if spare == [len(matrix) - 1] and used != sorted(used, reverse=True):
        return "where MindSpore's converter reorders the axes"
    return "WRONG"


def compare_layout_object(python):
    fields = ((2, 2, 2), ("dp", "sp", "mp"), [7, 6, 5, 4, 3, 2, 1, 0], (("mp", "dp"), "None", "sp"))
    [answer] = ask(python, [("layout_object", *fields)])
    layout = to_layout(answer, shape=(8, 3, 2))
    right = layout.tensor_map == (("mp", "dp"), (), ("sp",)) and list(layout.mesh.ranks) == fields[2]
    return report("Layout object", [(fields, "right" if right else "WRONG")])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has mindspore 2.10")
    parser.add_argument("--problems", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    problems = [oracle.random_problem(rng) for _ in range(args.problems)]
    faults = sum(compare_lists(args.python, problems, alltoall) for alltoall in (False, True))
    faults += check_cheapest(args.python, problems)
    faults += compare_optimizer_shards(args.python, rng, args.problems // 4)
    faults += compare_layout_object(args.python)
    compare_prices(problems[: args.problems // 4])
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
