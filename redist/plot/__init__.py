"""Pictures of layouts, plans and costs. Each function returns a matplotlib figure."""

from redist.plot.pictures import (
    plot_frontier,
    plot_layout,
    plot_plan,
    plot_sweep,
    plot_traffic,
)
from redist.plot.pictures import save_plan_picture as save_plan_picture

__all__ = ["plot_frontier", "plot_layout", "plot_plan", "plot_sweep", "plot_traffic"]
