"""Time and memory of `redist audit` on large modules, beside XLA's own parser on the same text.

python benchmarks/hlo_audit.py [--lines 12500 25000 50000 100000] [--devices 8]
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from redist.base.text import table

AUDIT = "import sys; from redist.cli import main; sys.exit(main(['audit', sys.argv[1], '--json']))"
XLA_PARSE = "import sys; from jaxlib import _hlo; _hlo.hlo_module_from_text(open(sys.argv[1]).read())"

# One layer has a needed all-reduce, a gather that a fusion slices, and an all-reduce of replicated data.
FUSION = """%fused.{n} (p: f32[{rows},{width}], t: s32[{devices}], i: u32[]) -> f32[128,{width}] {{
  %p.{n} = f32[{rows},{width}]{{1,0}} parameter(0)
  %t.{n} = s32[{devices}]{{0}} parameter(1)
  %i.{n} = u32[] parameter(2)
  %row.{n} = s32[1]{{0}} dynamic-slice(%t.{n}, %i.{n}), dynamic_slice_sizes={{1}}, {meta}
  %at.{n} = s32[] bitcast(%row.{n}), {meta}
  %zero.{n} = s32[] constant(0)
  ROOT %s.{n} = f32[128,{width}]{{1,0}} dynamic-slice(%p.{n}, %at.{n}, %zero.{n}), \
dynamic_slice_sizes={{128,{width}}}, {meta}
}}
"""
LAYER = """  %wide.{n} = f32[128,{width}]{{1,0}} dot(%x.{n}, %w.{kind}), lhs_contracting_dims={{1}}, \
rhs_contracting_dims={{0}}, {meta}
  %gather.{n} = f32[{rows},{width}]{{1,0}} all-gather(%wide.{n}), {wiring}, dimensions={{0}}, {meta}
  %part.{n} = f32[128,{width}]{{1,0}} fusion(%gather.{n}, %table, %id), kind=kLoop, calls=%fused.{n}, {meta}
  %tanh.{n} = f32[128,{width}]{{1,0}} tanh(%part.{n}), {meta}
  %back.{n} = f32[128,512]{{1,0}} dot(%tanh.{n}, %w.{kind}), lhs_contracting_dims={{1}}, \
rhs_contracting_dims={{1}}, {meta}
  %sum.{n} = f32[128,512]{{1,0}} all-reduce(%back.{n}), {wiring}, to_apply=%add, {meta}
  %again.{n} = f32[128,512]{{1,0}} all-reduce(%sum.{n}), {wiring}, to_apply=%add, {meta}
  %x.{next} = f32[128,512]{{1,0}} add(%again.{n}, %x.{n}), {meta}
"""
WIDTHS = [512 * k for k in range(1, 17)]


def module_text(lines: int, devices: int) -> str:
    layers = [
        {
            "n": n,
            "next": n + 1,
            "kind": n % len(WIDTHS),
            "width": WIDTHS[n % len(WIDTHS)],
            "devices": devices,
            "rows": 128 * devices,
            "meta": f'metadata={{op_name="jit(step)/layer_{n}/op" source_file="model.py" source_line={n}}}',
            "wiring": f"channel_id=1, replica_groups=[1,{devices}]<=[{devices}], use_global_device_ids=true",
        }
        for n in range(-(-lines // (FUSION + LAYER).count("\n")))
    ]
    offsets = ",".join(str(128 * n) for n in reversed(range(devices)))
    return "".join(
        [
            f"HloModule layers, is_scheduled=true, num_partitions={devices}\n",
            "%add {\n  %a = f32[] parameter(0)\n  %b = f32[] parameter(1)\n  %c = f32[] add(%a, %b)\n}\n",
            *(FUSION.format(**layer) for layer in layers),
            "ENTRY %main {\n  %x.0 = f32[128,512]{1,0} parameter(0)\n  %id = u32[] partition-id()\n",
            f"  %table = s32[{devices}]{{0}} constant({{{offsets}}})\n",
            *(f"  %w.{k} = f32[512,{width}]{{1,0}} parameter({k + 1})\n" for k, width in enumerate(WIDTHS)),
            *(LAYER.format(**layer) for layer in layers),
            "}\n",
        ]
    )


def measure(code: str, module: Path, output: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes of a fresh process."""
    with output.open("w") as file:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-c", code, str(module)], stdout=file)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{code} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[12_500, 25_000, 50_000, 100_000])
    parser.add_argument("--devices", type=int, default=8)
    args = parser.parse_args()
    rows: list[list[object]] = [
        ["lines", "collectives", "findings", "wall s", "CPU s", "MB", "over XLA's parser"]
    ]
    with tempfile.TemporaryDirectory() as folder:
        module, output = Path(folder, "module.hlo"), Path(folder, "report.json")
        for lines in args.lines:
            module.write_text(module_text(lines, args.devices))
            _, peer, _ = measure(XLA_PARSE, module, output)
            wall, cpu, megabytes = measure(AUDIT, module, output)
            found = json.loads(output.read_text())["collectives"]
            counts = [lines, len(found), sum(len(entry["findings"]) for entry in found)]
            rows.append([*counts, f"{wall:.2f}", f"{cpu:.2f}", f"{megabytes:.0f}", f"{cpu / peer:.1f}x"])
    print(table(rows, right=range(7)))


if __name__ == "__main__":
    main()
