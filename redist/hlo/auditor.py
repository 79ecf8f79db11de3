"""Lists a module's collectives with what they cost, and what could be spared."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from redist.base.text import bytes_text, printable, seconds_text, table
from redist.cost import load_cluster
from redist.hlo.groups import Rows, collective, result_shape, world_of
from redist.hlo.loops import Context, contexts
from redist.hlo.module import STRING, Instruction, Module, leaves, unquoted
from redist.hlo.opcodes import DEVICE_IDS, MARKERS, TO_LOCAL
from redist.hlo.stages import as_program
from redist.hlo.waste import Finding, Inspector

_FIELD = re.compile(rf"\b(\w++)=({STRING}|\d{{1,18}})")
_HEADLINES = {
    "gather_then_slice": "gathers more than the slices that follow use",
    "all_reduce_then_slice": "reduces more than the slices that follow use",
    "replicated_all_reduce": "reduces data that its groups already share",
}


@dataclass(frozen=True)
class Collective:
    """One collective. Shapes and `bytes` are one device's; `seconds` is modelled, for one run.

    `count` is how often it runs, taking a loop of unknown length as one trip and every branch as taken.
    """

    name: str
    opcode: str
    dtype: str
    operand_shapes: list[list[int]]
    result_shapes: list[list[int]]
    group_size: int | None
    groups: Rows | None
    pairs: Rows | None
    loops: list[int | None]
    in_loop_condition: bool
    count: int
    count_is_exact: bool
    bytes: int
    seconds: float
    source: str | None
    op_name: str | None
    hlo_line: int
    findings: list[Finding]


@dataclass(frozen=True, repr=False)
class Report:
    """What `audit` found. `str()` gives a table, and `to_dict()` the same as JSON."""

    module: str
    devices: int
    cluster: str
    partitioned: bool
    collectives: list[Collective]

    @property
    def seconds(self) -> float:
        """The time of all collectives, one after another."""
        return math.fsum(entry.count * entry.seconds for entry in self.collectives)

    @property
    def saving(self) -> float:
        return math.fsum(entry.count * found.saving for entry in self.collectives for found in entry.findings)

    def to_dict(self) -> dict[str, Any]:
        as_lists = cache(lambda rows: rows and list(map(list, rows)))
        plans = cache(Finding.to_dict)
        entries = [
            vars(entry)
            | {"groups": as_lists(entry.groups), "pairs": as_lists(entry.pairs)}
            | {"findings": list(map(plans, entry.findings))}
            for entry in self.collectives
        ]
        return vars(self) | {"seconds": self.seconds, "saving": self.saving, "collectives": entries}

    def __str__(self) -> str:
        lines = [
            f"{printable(self.module)}: {len(self.collectives)} collective(s) on {self.devices} device(s), "
            f"{seconds_text(self.seconds)} modelled on {printable(self.cluster)}"
            + f", of which {seconds_text(self.saving)} can be saved"
            * bool(self.saving)
        ]
        if not self.partitioned:
            lines.append(
                "This module is not partitioned yet, so XLA will add collectives: audit the compiled text."
            )
        if self.collectives:
            header = ["name", "opcode", "result", "groups", "bytes", "time", "runs", "source"]
            lines += ["", table([header, *map(_row, self.collectives)], right=(4, 5, 6))]
        if not all(entry.count_is_exact for entry in self.collectives):
            lines.append("?: a loop of unknown length counts as one trip, and every branch as taken")
        for entry in self.collectives:
            for finding in entry.findings:
                lines += ["", *_explained(entry, finding)]
        return "\n".join(lines)

    __repr__ = __str__


def _row(entry: Collective) -> list[object]:
    first, *others = entry.result_shapes or [[]]
    result = f"{entry.dtype}[{','.join(map(str, first))}]" + f" +{len(others)}" * bool(others)
    groups = f"{len(entry.groups)} of {entry.group_size or 'mixed size'}" if entry.groups else None
    return [
        *(entry.name, entry.opcode, result, groups or f"{len(entry.pairs or ())} pairs"),
        *(
            bytes_text(entry.bytes),
            seconds_text(entry.seconds),
            f"{entry.count}{'?' * (not entry.count_is_exact)}",
        ),
        entry.source or entry.op_name or "-",
    ]


def _explained(entry: Collective, finding: Finding) -> list[str]:
    operand = f" (operand {finding.operand})" * (len(entry.operand_shapes) > 1)
    lines = [f"{entry.name}{operand} {_HEADLINES[finding.kind]}"]
    if plan := finding.plan:
        lines += [f"  has:     {plan.source}", f"  needs:   {plan.target}"]
    if finding.assumed:
        lines.append("  (the text leaves out the slices' offsets, so these ranks are assumed)")
    cost = (
        f" ({seconds_text(plan.cost.seconds)}, largest tile {bytes_text(plan.cost.tile_bytes)})"
        if plan
        else ""
    )
    total = f" a run, {seconds_text(entry.count * finding.saving)} in all" * (entry.count != 1)
    return [*lines, f"  instead: {finding.advice}{cost}", f"  saves:   {seconds_text(finding.saving)}{total}"]


def audit(module: Any, *, cluster: Any = "h100", replicas: int | None = None) -> Report:
    """Price each collective of a compiled module on a cluster, and look for cheaper ways.

    `replicas` serves where the module does not say how many there are.
    """
    module, cluster = as_program(module).module, load_cluster(cluster)
    inspector, entries = Inspector(module, world := world_of(module, replicas), cluster), []
    reached = contexts(inspector.replication.folder)
    for computation in module.computations.values():
        for instruction in computation.instructions if computation in reached else ():
            if collective(instruction):
                with instruction.located():
                    entries.append(_entry(instruction, reached[computation], inspector))
    return Report(module.name, world.size, cluster.name, _is_partitioned(module), entries)


def _is_partitioned(module: Module) -> bool:
    """`num_partitions` proves nothing: XLA sets it before its first pass."""
    if any(row.target in MARKERS + TO_LOCAL for row in module.instructions()):
        return False
    return (
        "is_scheduled" in module.attributes
        or "_spmd" in module.entry.name  # the partitioner's mark
        or any(collective(row) or row.opcode in DEVICE_IDS for row in module.instructions())
        or not any("sharding" in row.attributes for row in module.instructions())
    )


def _entry(instruction: Instruction, context: Context, inspector: Inspector) -> Collective:
    opcode, groups = collective(instruction) or "", inspector.world.groups(instruction)
    operands = [leaf for operand in instruction.operands for leaf in leaves(operand.shape)]
    results, is_permute = leaves(result_shape(instruction)), opcode == "collective-permute"
    sent = operands[:1] if opcode == "ragged-all-to-all" else operands  # the others say where it goes
    nbytes = max(sum(array.nbytes for array in side) for side in (sent, results))
    seconds = inspector.seconds(opcode, groups, nbytes)
    metadata = _fields(instruction.attributes.get("metadata", ""))
    return Collective(
        name=instruction.name,
        opcode=opcode,
        dtype=results[0].dtype if results else "",
        operand_shapes=[list(array.dims) for array in operands],
        result_shapes=[list(array.dims) for array in results],
        group_size=None if is_permute else groups.size,
        groups=None if is_permute else groups.rows,
        pairs=groups.rows if is_permute else None,
        loops=list(context.loops),
        in_loop_condition=context.in_condition,
        count=context.runs,
        count_is_exact=context.exact,
        bytes=nbytes,
        seconds=seconds,
        source=_source(inspector.module, metadata),
        op_name=metadata.get("op_name"),
        hlo_line=instruction.line,
        findings=inspector.findings(instruction, seconds),
    )


def _fields(text: str) -> dict[str, str]:
    return {key: unquoted(value) for key, value in _FIELD.findall(text)}


def _source(module: Module, metadata: dict[str, str]) -> str | None:
    """`file:line` in the user's program. Old text has it in place, and current text in tables."""
    fields = dict(metadata)

    def row(table: str, key: str) -> str:
        number = fields.get(key, "")
        return module.tables.get(table, {}).get(int(number), "") if number.isdecimal() else ""

    fields |= _fields(row("StackFrames", "stack_frame_id"))
    fields |= _fields(row("FileLocations", "file_location_id"))
    file = unquoted(row("FileNames", "file_name_id")) or fields.get("source_file")
    line = fields.get("line") or fields.get("source_line")
    return f"{file}:{line}" if file and line else file
