"""Cluster profiles: TOML files, and their form inside saved plans."""

from __future__ import annotations

import os
import tomllib
from dataclasses import asdict
from functools import cache
from importlib import resources
from typing import Any

from redist.cost.cluster import Cluster, Level
from redist.files import read_text


@cache
def _shipped(name: str) -> Cluster:
    return cluster_from_dict(
        tomllib.loads((resources.files("redist.cost_models") / f"{name}.toml").read_text())
    )


def load_cluster(cluster: str | os.PathLike[str] | Cluster) -> Cluster:
    """A shipped profile by name, or the one in a TOML file."""
    if isinstance(cluster, Cluster):
        return cluster
    if cluster in ("h100", "loopback", "reference"):
        return _shipped(cluster)
    return cluster_from_dict(tomllib.loads(read_text(cluster)))


def cluster_from_dict(record: Any) -> Cluster:
    levels = tuple(Level(**{"size": None} | level) for level in record["levels"])
    return Cluster(record["name"], levels, record["per_peer"])


def cluster_to_dict(cluster: Cluster) -> dict[str, Any]:
    return asdict(cluster)
