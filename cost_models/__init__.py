"""Cluster profiles, installed as `redist.cost_models`."""
