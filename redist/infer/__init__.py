"""Proposes: the greedy inferer's one plan, and the layouts that a search may pass through."""
