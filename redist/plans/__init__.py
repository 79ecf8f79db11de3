"""`Plan`, with its saved, printed and dynamic forms."""

from redist.plans.plan import (
    Plan,
    at_hints,
    changed_plan,
    dynamic_sizes,
    in_symbols,
    make_plan,
    simulate,
    simulated,
)
