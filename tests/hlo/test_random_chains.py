"""Random chains of collectives and views, run by the interpreter on elements that all differ."""

import math
import os
import random

import numpy as np
import pytest

import redist
from redist import hlo
from tests.hlo import xla

CASES = int(os.environ.get("REDIST_CASES", 120))
DEVICES = 12
GROUPS = [
    "[6,2]<=[12]",
    "[2,6]<=[12]",
    "[4,3]<=[2,3,2]T(0,2,1)",
    "[6,2]<=[2,6]T(1,0)",
    "[3,4]<=[2,3,2]T(1,2,0)",
]
STEPS = ["gather", "swap", "pieces", "permute", "window", "window", "slice", "transpose", "reshape", "negate"]


class Program:
    def __init__(self, draw):
        self.draw, self.rows, self.dims, self.last = draw, [], (12, 6, 4), "a"

    def add(self, dims, text):
        self.rows.append(f"v{len(self.rows)} = s32[{','.join(map(str, dims))}] {text}")
        return f"v{len(self.rows) - 1}"

    def step(self, kind):
        draw, dims, x = self.draw, list(self.dims), self.last
        dim, groups = draw.randrange(len(dims)), draw.choice(GROUPS)
        members, wiring = int(groups[3]), f"channel_id=1, replica_groups={groups}"
        parts = draw.choice([n for n in (1, 2, 3, 4, 6) if dims[dim] % n == 0])

        def sliced(n, count):
            ends = [
                (n * size // count, (n + 1) * size // count) if d == dim else (0, size)
                for d, size in enumerate(dims)
            ]
            return [
                b - a for a, b in ends
            ], f"slice({x}), slice={{{','.join(f'[{a}:{b}]' for a, b in ends)}}}"

        if kind == "gather" and math.prod(dims) < 3000:
            dims[dim] *= members
            text = f"all-gather({x}), {wiring}, use_global_device_ids=true, dimensions={{{dim}}}"
        elif kind == "swap" and dims[dim] % members == 0:
            text = f"all-to-all({x}), {wiring}, dimensions={{{dim}}}"
        elif kind == "pieces" and dims[dim] % members == 0:
            pieces, piece = [self.add(*sliced(n, members)) for n in range(members)], sliced(0, members)[0]
            shape, name = ",".join([f"s32{piece}"] * members), f"t{len(self.rows)}"
            self.rows.append(f"{name} = ({shape}) all-to-all({','.join(pieces)}), {wiring}")
            got = [self.add(piece, f"get-tuple-element({name}), index={n}") for n in range(members)]
            dims, dim = piece, draw.randrange(len(dims))
            dims[dim] *= members
            text = f"concatenate({','.join(got)}), dimensions={{{dim}}}"
        elif kind == "permute":
            order = np.arange(DEVICES).reshape(2, 3, 2).transpose(draw.sample(range(3), 3)).ravel()
            pairs = ",".join(f"{{{a},{b}}}" for a, b in enumerate(order))
            text = f"collective-permute({x}), channel_id=1, source_target_pairs={{{pairs}}}"
        elif kind == "window":
            dims[dim], stride = dims[dim] // parts, draw.choice([1, 2, 6])
            starts = ",".join(str(device // stride % parts * dims[dim]) for device in range(DEVICES))
            row = self.add([1], f"dynamic-slice({self.add([DEVICES], f'constant({{{starts}}})')}, id)")
            at = self.add([], f"reshape({row})")
            text = f"dynamic-slice({x}, {','.join(at if d == dim else 'zero' for d in range(len(dims)))})"
        elif kind == "slice":
            dims, text = sliced(draw.randrange(parts), parts)
        elif kind == "transpose":
            order = draw.sample(range(len(dims)), len(dims))
            dims, text = (
                [dims[d] for d in order],
                f"transpose({x}), dimensions={{{','.join(map(str, order))}}}",
            )
        elif kind == "reshape":
            dims[dim] //= parts
            dims[draw.randrange(len(dims))] *= parts
            text = f"reshape({x})"
        else:
            text = f"negate({x})"
        self.dims, self.last = dims, self.add(dims, text)


@pytest.fixture(scope="module")
def bytes_only(tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "slow.toml"
    path.write_text('[[levels]]\nname = "network"\nbandwidth = 1e4\nlatency = 1e-9\n')
    return path


def test_a_findings_plan_brings_each_device_all_that_it_uses(bytes_only):
    tiles, checked = np.arange(1, 1 + DEVICES * 288, dtype=np.int32).reshape(DEVICES, 12, 6, 4), 0
    for seed in range(CASES):
        program = Program(draw := random.Random(seed))
        for kind in [draw.choice(STEPS[:4]), *draw.choices(STEPS, k=draw.randint(1, 5))]:
            program.step(kind)
        sharding = draw.choice(
            ["", ", sharding={devices=[2,3,2]<=[12]}", ", sharding={devices=[1,6,2]<=[2,6]T(1,0)}"]
        )
        start = (
            f"a = s32[12,6,4] parameter(0){sharding}\nid = u32[] partition-id()\nzero = s32[] constant(0)\n"
        )
        text = xla.program(start + "\n".join(program.rows), f"num_partitions={DEVICES}")
        report = hlo.audit(text, cluster=bytes_only)
        assert report.saving <= report.seconds * (1 + 1e-9)
        for finding in report.collectives[0].findings if report.collectives else ():
            source = finding.plan.source
            if len(finding.collectives) < len(report.collectives) or source.mesh.size < DEVICES:
                continue
            if source.local_shape(0)[-3:] == (12, 6, 4):  # or else the plan is for a part of the tiles
                shards = {
                    device: tiles[device].reshape(source.local_shape(device)) for device in range(DEVICES)
                }
                got = redist.simulate(finding.plan, shards)
                for device, result in enumerate(hlo.evaluate(text, [[tile] for tile in tiles])):
                    assert np.isin(abs(result), got[device]).all(), text
                checked += 1
    assert checked > CASES / 10
