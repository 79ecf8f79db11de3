"""Checks for anyone's resharding: operator lists, per-rank programs and black-box functions."""

from redist.testing.programs import check_programs
from redist.testing.report import Report

__all__ = ["Report", "check_programs"]
