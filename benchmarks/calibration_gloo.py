"""Does a profile fitted on gloo put rival plans in the order of their real times?

    python benchmarks/calibration_gloo.py [--ranks 4] [--problems 24] [--output fitted.toml]

Calibrates on processes of this machine, then times every distinct plan that the planners offer for
some seeded random problems. To show how far the measurement itself can be trusted, the plans
are timed twice, and the second timing is scored as if it were a profile.
"""

import argparse
import itertools
import math
import os
import random
import statistics
import sys
import tempfile

import torch
import torch.distributed as dist

import redist
from redist.base.text import table
from redist.calibration import fit_live
from redist.calibration.live import Job

CLEAR_GAP = 1.2


def random_problem(rng, mesh):
    def layout(shape, may_be_pending):
        dimensions, pending = [[], []], []
        for axis in rng.sample(["a", "b"], 2):
            rng.choice([*dimensions, *dimensions, [], *[pending] * (2 * may_be_pending)]).append(axis)
        return redist.Layout(mesh, shape, dimensions, unreduced=pending)

    side = mesh.size * rng.choice([8, 32, 128, 256, 512])
    return layout((side, side), True), layout((side, side), False)


def rival_plans(source, target, cluster):
    """Plans that differ in the messages that they send."""
    plans = [redist.greedy_plan(source, target, dtype="float32")]
    for ops, limit, model in itertools.product(
        ["all", "portable", "mindspore"], ["auto", None], [cluster, "reference"]
    ):
        plans.append(redist.plan(source, target, dtype="float32", cluster=model, ops=ops, memory_limit=limit))
    kinds = {
        (plan.cost.bytes, *(step.op for step in plan.steps if step.op not in ("split", "reshape"))): plan
        for plan in plans
    }
    return list(kinds.values())


def scores(predicted, measured):
    """Each argument has a list of times for each problem."""
    pairs = [
        (max(m1, m2) / min(m1, m2), 0.5 if math.isclose(p1, p2) else (p1 < p2) == (m1 < m2))
        for times in zip(predicted, measured)
        for (p1, m1), (p2, m2) in itertools.combinations(zip(*times), 2)
    ]
    clear = [right for gap, right in pairs if gap > CLEAR_GAP]
    regrets = [real[model.index(min(model))] / min(real) for model, real in zip(predicted, measured)]
    errors = [abs(p / m - 1) for times in zip(predicted, measured) for p, m in zip(*times)]
    return [
        f"{statistics.mean(right for _, right in pairs):.0%} of {len(pairs)}",
        f"{statistics.mean(clear):.0%} of {len(clear)}" if clear else "none",
        f"{statistics.geometric_mean(regrets):.3f}",
        f"{statistics.median(errors):.0%}",
    ]


def work(rank, args, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=args.ranks)
    fit, job, rng = fit_live(name="fitted"), Job(), random.Random(0)
    mesh, rivals = redist.Mesh({"a": 2, "b": args.ranks // 2}), []
    while len(rivals) < args.problems:
        if len(plans := rival_plans(*random_problem(rng, mesh), fit.cluster)) > 1:
            rivals.append(plans)
    measured, again = ([job.time(plans, args.rounds) for plans in rivals] for _ in range(2))
    dist.destroy_process_group()
    if rank:
        return
    rows = [
        ["", "pairs in order", f"of those {CLEAR_GAP}x apart", "its choice over the best", "median error"]
    ]
    for name, cluster in (("fitted", fit.cluster), ("loopback", "loopback"), ("reference", "reference")):
        predicted = [[plan.priced_on(cluster).cost.seconds for plan in plans] for plans in rivals]
        rows.append([name, *scores(predicted, measured)])
    rows.append(["timed again", *scores(again, measured)])
    print(
        fit,
        f"{sum(map(len, rivals))} plans for {len(rivals)} problems",
        table(rows, right=range(1, 5)),
        sep="\n\n",
    )
    if args.output:
        fit.save(args.output)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4, choices=range(4, 65, 2), metavar="EVEN")
    parser.add_argument("--problems", type=int, default=24)
    parser.add_argument(
        "--rounds", type=int, default=7, help="timings of each plan, of which the median counts"
    )
    parser.add_argument("--output", help="where to save the fitted profile")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (args, folder), args.ranks)


if __name__ == "__main__":
    main()
