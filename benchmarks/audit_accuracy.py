"""How much of a bad constraint's added time the audit finds at its line, and what its advice then removes.

python -m benchmarks.audit_accuracy [--unrolled] [--remat] [--recompile]
"""

import argparse
import re

import jax
from jax import P

import redist.jax
from benchmarks import audit_models as models
from redist import hlo
from redist.base.text import seconds_text, table

MISTAKES = {
    models.transformer: [P(None, ("tp", "dp")), P(), P("dp"), P("tp", None, "dp"), P("dp", "tp")],
    models.experts: [P(None, None, ("tp", "dp")), P(), P("dp"), P("tp", "dp"), P(None, None, None, "tp")],
    models.gated: [P(), P(None, None, "tp"), P("dp", None, "tp"), P(("tp", "dp")), P(None, ("dp", "tp"))],
}


def constraint(spec):
    return lambda x: jax.lax.with_sharding_constraint(x, jax.NamedSharding(models.mesh(), spec))


MISTAKE_LINE = f"{__file__}:{constraint(None).__code__.co_firstlineno}"


def promised(report):
    """The saving at the bad constraint's line, and the change that saves most there."""
    found = [(e, f) for e in report.collectives for f in e.findings if e.source == MISTAKE_LINE]
    found.sort(key=lambda pair: -pair[0].count * pair[1].saving)
    return sum(entry.count * finding.saving for entry, finding in found), found[0][
        1
    ].change if found else None


def followed(change):
    """What stands in the constraint's place after a change."""
    if not (call := re.fullmatch(r"replace this constraint with (.*)", change)):
        assert change.startswith("remove this constraint"), change
        return lambda x: x

    def named(*entries):
        return jax.NamedSharding(models.mesh(), P(*entries))

    return lambda x: eval(call[1], {"redist": redist, "P": named, "x": x})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--unrolled", "--remat", "--recompile"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_disable_most_optimizations", True)  # of the machine code; the HLO is the same
    rows = [["model", "constraint", "adds", "found at its line", "removed / promised"]]
    for model, specs in MISTAKES.items():
        options = {"scan": not args.unrolled, "remat": args.remat}
        good = hlo.audit(model(lambda x: x, **options))
        for spec in specs:
            bad = hlo.audit(model(constraint(spec), **options), recompile=args.recompile)
            (saving, change), added, ratio = promised(bad), bad.seconds - good.seconds, "-"
            if saving:
                ratio = (
                    f"{(bad.seconds - hlo.audit(model(followed(change), **options)).seconds) / saving:.2f}"
                )
            rows.append([model.__name__, spec, seconds_text(added), f"{saving / added:.0%}", ratio])
    print(table(rows, right=(2, 3, 4)))


if __name__ == "__main__":
    main()
