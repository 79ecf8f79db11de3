"""Record the plans PyTorch DTensor makes for the corpus (needs torch; one process, no GPU).

    python benchmarks/recorders/record_dtensor.py [dtensor] [dtensor_mincost]

writes $DATA/peers/<peer>.jsonl. `dtensor` is the default behaviour (greedy, but
graph search when a shard order is not left to right); `dtensor_mincost` forces the search.

DTensor gets every benefit it would have on a well set up GPU cluster: Shard->Shard counts
as an all-to-all, every flattened mesh exists so that it can merge collectives, its cost
model sees 8 devices a host, shard orders go through the private `shard_order` field, and
equal arrangements are one mesh whatever their axes are called. `plan_seconds` is CPU time
(so that a busy machine does not count against it), caches cleared, mesh creation excluded.
"""

import functools
import itertools
import json
import logging
import math
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor import _redistribute as planner
from torch.distributed.tensor._collective_utils import MeshTopoInfo
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.testing._internal.distributed.fake_pg import FakeStore

DATA = Path(
    os.environ.get("DATA", Path(__file__).resolve().parent.parent / "data")
)  # holds corpus/ and peers/
# Even splits, sums and ranks 0..N-1 only: hard_cases has fields this script does not read.
SUITES = ("cross_mesh", "models", "same_mesh", "unreduced")
CAP_SECONDS = {"dtensor": 60, "dtensor_mincost": 10}
DEVICES_PER_HOST = 8


def load():
    files = [f for f in sorted((DATA / "corpus").glob("*.jsonl")) if f.stem in SUITES]
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


@functools.cache
def make_mesh(arrangement):
    names = tuple(f"d{i}" for i in range(len(arrangement)))
    ranks = torch.arange(math.prod(arrangement)).reshape(arrangement)
    mesh = DeviceMesh("cpu", ranks, mesh_dim_names=names)
    for count in range(2, len(names) + 1):
        for subset in itertools.combinations(names, count):
            mesh[subset]._flatten()
    return mesh


def make_spec(layout, tensor):
    axes = layout["axes"]
    placements = [Partial() if a in layout.get("unreduced", ()) else Replicate() for a in axes]
    order = []
    for dim, names in enumerate(layout["tensor_map"]):
        if names:
            order.append(ShardOrderEntry(dim, tuple(map(axes.index, names))))
        for name in names:
            placements[axes.index(name)] = Shard(dim)
    meta = TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
    mesh = make_mesh(tuple(layout["arrangement"]))
    return DTensorSpec(mesh, tuple(placements), meta, shard_order=tuple(order))


def local_shape(spec):
    return [n // shards for n, shards in zip(spec.shape, spec.num_shards_map)]


def replay(transforms, source, target):
    """The communication steps of `transforms`, and the largest buffer on the way.

    The search may pass through a split that does not divide; DTensor then sends the padding.
    """
    ranks, shape = source.mesh.mesh, local_shape(source)
    steps, peak = [], math.prod(shape)
    for transform in transforms:
        dims = getattr(transform, "original_mesh_dims", (transform.mesh_dim,))
        width = math.prod(ranks.shape[d] for d in dims)
        before, after = transform.src_dst_placements
        if after.is_shard():
            shape[after.dim] = -(-shape[after.dim] // width)
        size = math.prod(shape) * (width if after.is_shard() else 1)
        out = math.prod(shape) * (width if before.is_shard() else 1)
        if before.is_shard():
            shape[before.dim] = transform.logical_shape[before.dim]
        if kind := transform._comm_type_key():
            others = [d for d in range(ranks.ndim) if d not in dims]
            groups = ranks.permute(*others, *dims).reshape(-1, width).tolist()
            steps.append({"kind": kind, "groups": groups, "in_elements": size, "out_elements": out})
            peak = max(peak, size, out)
    assert shape == local_shape(target)
    return {"peak_elements": peak, "steps": steps}


def record(problem, peer):
    tensor = torch.empty(problem["shape"], dtype=getattr(torch, problem["dtype"]), device="meta")
    source, target = make_spec(problem["source"], tensor), make_spec(problem["target"], tensor)
    planner._gen_transform_infos.cache_clear()
    planner.clear_redistribute_planner_cache()
    MeshTopoInfo.build_from_mesh.cache_clear()
    failure = None
    start = time.thread_time()
    signal.setitimer(signal.ITIMER_PROF, CAP_SECONDS[peer])
    try:
        if source.mesh != target.mesh:  # let DTensor refuse in its own words
            planner.redistribute_local_tensor(tensor, source, target)
        with planner.use_min_cost_redistribution_plan(peer == "dtensor_mincost"):
            transforms = planner._gen_transform_infos(source, target)
        transforms = planner._optimize_transform_infos(
            transforms, source.mesh, source.placements, target.placements
        )
    except TimeoutError:
        failure = {"status": "timeout", "note": f"no plan after {CAP_SECONDS[peer]} s"}
    except NotImplementedError as error:
        failure = {"status": "unsupported", "note": str(error)}
    except Exception as error:
        failure = {"status": "error", "note": repr(error)[:300]}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    seconds = {"plan_seconds": round(time.thread_time() - start, 6)}
    if failure:
        return failure | seconds | {"peak_elements": None, "steps": None}
    status = {"status": "ok"}
    if not all(DTensorSpec.is_default_device_order(s.shard_order) for s in (source, target)):
        status["note"] = "non-default shard order: private API, always graph search"
    return status | seconds | replay(transforms, source, target)


def set_up(world_size):
    def time_out(*_):
        raise TimeoutError

    signal.signal(signal.SIGPROF, time_out)
    planner.logger.setLevel(logging.ERROR)
    _mesh_resources.num_devices_per_host = lambda _: DEVICES_PER_HOST
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())


def main():
    problems = load()
    set_up(max(math.prod(p["source"]["arrangement"]) for p in problems))
    for peer in sys.argv[1:] or CAP_SECONDS:
        record(problems[-1], peer)  # keep lazy imports out of the first timing
        path = DATA / "peers" / f"{peer}.jsonl"
        path.parent.mkdir(exist_ok=True)
        with path.open("w", buffering=1) as out:
            for problem in problems:
                head = {"name": problem["name"], "peer": peer, "version": torch.__version__}
                print(json.dumps(head | record(problem, peer), separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
