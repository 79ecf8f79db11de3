"""Plan, price and verify how a sharded tensor moves from one layout to another."""

from typing import TYPE_CHECKING, Any

from redist.errors import RedistError, WrongPlanError
from redist.layout import Layout, Mesh
from redist.planner import clear_caches, greedy_plan, plan
from redist.plans import Plan, simulate

if TYPE_CHECKING:
    from redist.model import ModelPlan, plan_model

__all__ = [
    "Layout",
    "Mesh",
    "ModelPlan",
    "Plan",
    "RedistError",
    "WrongPlanError",
    "clear_caches",
    "greedy_plan",
    "plan",
    "plan_model",
    "simulate",
]


def _html(value: Layout | Plan) -> str:
    from redist.plot.html import layout_html, plan_html

    return layout_html(value) if isinstance(value, Layout) else plan_html(value)


# Jupyter asks the object itself for its picture. It is given here, so that the core knows nothing of drawing.
Layout._repr_html_ = Plan._repr_html_ = _html  # type: ignore[attr-defined]


def __getattr__(name: str) -> Any:
    """Whole-model planning is loaded on first use, to keep `import redist` quick."""
    if name in ("ModelPlan", "plan_model"):
        from redist import model

        return getattr(model, name)
    raise AttributeError(f"module 'redist' has no attribute {name!r}")
