"""Two checks of a plan: a proof on regions and terms, and a run on numpy arrays."""
