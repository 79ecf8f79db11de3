"""Does `redist calibrate` find the links' rates, and does its profile put plans in their real order?

    python benchmarks/calibration_gloo.py [--nodes 2 --per-node 4 --inside 4e6 --across 1e6]
    python benchmarks/calibration_gloo.py --loopback

Runs the plain command on the testbed (which needs root and iproute2), or on four processes of this machine.
Then it times, for seeded random problems, every distinct plan that the planners offer, overlapped ones too.
A pair of plans for one problem counts if their measured times differ by a tenth or more; if the model has
them equal, it is in the wrong order. A second timing is scored as if it were a profile, to show the noise.
"""

import argparse
import itertools
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import redist
from redist.base.text import table
from redist.cost import load_cluster

GAP = 1.1


def random_problem(rng, ranks, sides):
    sizes = rng.choice([(2, ranks // 2), (ranks // 2, 2), *[(2, 2, ranks // 4)] * (ranks % 8 == 0)])
    mesh, shape = redist.Mesh(dict(zip("abc", sizes))), (rng.choice(sides), rng.choice(sides))

    def layout(may_be_pending):
        dimensions, pending = [[], []], []
        for axis in rng.sample("abc"[: len(sizes)], len(sizes)):
            rng.choice([*dimensions, *dimensions, [], *[pending] * may_be_pending]).append(axis)
        return redist.Layout(mesh, shape, dimensions, unreduced=pending)

    return layout(True), layout(False)


def alternatives(source, target, cluster):
    """Plans that differ in the messages that they send, all to be run as `cluster` says."""
    plans = [
        redist.greedy_plan(source, target, dtype="float32"),
        redist.plan(source, target, dtype="float32", cluster=cluster, overlap=True),
    ]
    for ops, limit, model in itertools.product(
        ["all", "portable", "mindspore"], ["auto", None], [cluster, "reference"]
    ):
        plans.append(redist.plan(source, target, dtype="float32", cluster=model, ops=ops, memory_limit=limit))
    kinds = {
        (plan.cost.bytes, *(step.op for step in plan.steps if step.op not in ("split", "reshape"))): plan
        for plan in plans
    }
    return [plan.priced_on(cluster) for plan in kinds.values()]


def problems(args, ranks):
    rng, found = random.Random(args.seed), []
    sides = (128, 512, 2048) if args.loopback else (256, 384, 512)
    while len(found) < args.problems:
        if len(plans := alternatives(*random_problem(rng, ranks, sides), args.profile)) > 1:
            found.append(plans)
    return found


def scores(predicted, measured):
    """Each argument has a list of times for each problem."""
    in_order = [
        not math.isclose(p1, p2) and (p1 < p2) == (m1 < m2)
        for times in zip(predicted, measured)
        for (p1, m1), (p2, m2) in itertools.combinations(zip(*times), 2)
        if max(m1, m2) >= GAP * min(m1, m2)
    ]
    regrets = [real[model.index(min(model))] / min(real) for model, real in zip(predicted, measured)]
    errors = [abs(p / m - 1) for times in zip(predicted, measured) for p, m in zip(*times)]
    return [
        f"{statistics.mean(in_order):.0%}: {sum(in_order)} of {len(in_order)}",
        f"{statistics.geometric_mean(regrets):.3f}",
        f"{statistics.median(errors):.1%}",
    ]


def time_plans(args):
    """The part that every rank runs."""
    import torch
    import torch.distributed as dist

    import redist.torch

    def seconds(plan):
        shard = torch.ones(plan.source.local_shape(dist.get_rank()))
        dist.barrier()
        start, _, end = time.monotonic(), redist.torch.run(plan, shard), time.monotonic()
        span = torch.tensor([-start, end], dtype=torch.float64)  # one machine, so one clock
        dist.all_reduce(span, dist.ReduceOp.MAX)
        return float(span.sum())

    dist.init_process_group("gloo")
    box = [problems(args, dist.get_world_size()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    (rivals,), rounds = box, 7 if args.loopback else 1
    # The first pass lowers and verifies each plan, and is not counted.
    passes = [[[seconds(plan) for plan in plans] for plans in rivals] for _ in range(1 + 2 * rounds)]
    measured, again = (
        [[statistics.median(times) for times in zip(*problem)] for problem in zip(*passes[first::2])]
        for first in (1, 2)
    )
    if dist.get_rank() == 0:
        report(args, rivals, measured, again)
    dist.destroy_process_group()


def report(args, rivals, measured, again):
    rows = [["", "pairs in order", "its choice over the quickest", "median error"]]
    for name, cluster in {
        "fitted": args.profile,
        **({"loopback": "loopback"} if args.loopback else {}),
    }.items():
        predicted = [[plan.priced_on(cluster).cost.seconds for plan in plans] for plans in rivals]
        rows.append([name, *scores(predicted, measured)])
    rows.append(["timed again", *scores(again, measured)])
    for plans, *times in zip(rivals, measured, again) if args.verbose else ():
        print(f"{plans[0].source} to {plans[0].target}")
        for plan, *both in zip(plans, *times):
            figures = (f"{1e3 * each:7.1f}" for each in (plan.cost.seconds, *both))
            print(*figures, "ms ", *(step.op for step in plan.steps))
    print(f"{sum(map(len, rivals))} plans for {len(rivals)} problems\n{table(rows, right=range(1, 4))}")


def launch(args, *command):
    if args.loopback:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
        launcher = f"-m torch.distributed.run {rendezvous} --nproc-per-node 4 --no-python".split()
    else:
        links = [
            f"--{n.replace('_', '-')}={getattr(args, n)}" for n in ("nodes", "per_node", "inside", "across")
        ]
        launcher = [Path(__file__).with_name("testbed.py"), *links, "--"]
    subprocess.run([sys.executable, *launcher, sys.executable, *command], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    defaults = {"nodes": 2, "per-node": 4, "inside": 4e6, "across": 1e6, "problems": 24, "seed": 0}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--loopback", action="store_true", help="four processes, with no testbed")
    parser.add_argument("--profile", metavar="FILE", help="one that is fitted already")
    parser.add_argument("--verbose", action="store_true", help="list each plan's modelled and measured times")
    args = parser.parse_args()
    if "RANK" in os.environ:
        return time_plans(args)
    with tempfile.TemporaryDirectory() as folder:
        profile = args.profile or f"{folder}/fitted.toml"
        if not args.profile:
            start = time.monotonic()
            launch(args, "-m", "redist", "calibrate", "--output", profile)
            print(f"Calibration took {time.monotonic() - start:.0f} s.")
        rates = () if args.loopback else (args.across, args.inside)
        for level, rate in zip(load_cluster(profile).levels[::-1], rates):
            error = level.bandwidth / rate - 1
            print(f"{level.name}: found {level.bandwidth:.3g} for {rate:.3g}, {error:+.1%}", flush=True)
        return launch(args, *sys.argv, "--profile", profile)


if __name__ == "__main__":
    main()
