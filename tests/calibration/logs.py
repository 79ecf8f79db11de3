"""Writes made-up timings in the layouts of nccl-tests."""

PROGRAMS = ["all_gather", "all_reduce", "alltoall", "reduce_scatter", "sendrecv"]
SIZES = [2**power for power in range(10, 31, 2)]


def log_text(collective, nodes, per_node, microseconds, *, sizes=SIZES, old=False, named=False, checked=True):
    """`microseconds` is a function of the size."""
    n = nodes * per_node
    lines = [f"# Collective test starting: {collective}_perf"] * named
    lines += ["# nThread 1 nGpus 1 minBytes 8 maxBytes 1073741824 step: 2(factor)", "#", "# Using devices"]
    for rank in range(n):
        group = "" if old else "Group  0 "
        host = f"gpu-{rank // per_node:02}"
        lines.append(f"#  Rank {rank:2} {group}Pid {700 + rank:6} on {host:>10} device  0 [0x07] Some GPU")
    lines += ["#", "#       size         count      type   redop    root     time   algbw   busbw #wrong"]
    chunked = collective in ("all_gather", "alltoall", "reduce_scatter")
    factor = (n - 1) / n if chunked else 2 * (n - 1) / n if collective == "all_reduce" else 1
    redop = "none" if collective in ("all_gather", "alltoall", "broadcast") else "sum"
    root = 0 if collective == "broadcast" else -1
    if old:
        middle = {"all_gather": "", "broadcast": "       0"}.get(collective, "     sum")
    else:
        middle = f"{redop:>8}{root:8}"
    first = ("2e-07" if old else "0") if checked else "N/A"
    second = "N/A" if collective in ("alltoall", "sendrecv") else first
    for size in sizes:
        count = size // 4 // (n if chunked else 1)
        size = count * 4 * (n if chunked else 1)
        time = microseconds(size)
        halves = [
            f"  {t:7.{2 if t < 100 else 1 if t < 10000 else 0}f}  {size / t / 1e3:6.2f}  "
            f"{size / t / 1e3 * factor:6.2f}  {check:>5}"
            for t, check in ((time, first), (time * 0.97, second))
        ]
        lines.append(f"{size:12}  {count:12}     float{middle}{''.join(halves)}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 41.6617", "#", ""])
