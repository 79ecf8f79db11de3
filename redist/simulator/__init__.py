"""The numpy executor of per-rank programs."""
