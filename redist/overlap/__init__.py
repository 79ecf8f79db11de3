"""Overlapped plans: routes for each cell of the tensor, and OR-Tools' mix of them over the rounds."""

from redist.overlap.planning import overlapped_steps
