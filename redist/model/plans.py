"""A model plan: the rounds that move all of a model's tensors, as an immutable value."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from redist.base.files import read_records, write_text
from redist.base.value import Value
from redist.cost import Cluster, load_cluster, pair_traffic
from redist.errors import RedistError, located, whole_number
from redist.layout import Layout
from redist.model.floor import model_floor
from redist.model.groups import Group, ranks_of
from redist.model.moves import Boxes, Moves, staging
from redist.model.parcels import parcels_of
from redist.model.programs import Round, indexed_rounds, rank_program
from redist.model.proof import verify_moves
from redist.model.report import model_text
from redist.model.saved import model_fields, model_to_dict
from redist.program import Program


@dataclass(frozen=True)
class ModelCost:
    """The modelled time, the bytes that all ranks send, and the most that one stages at any moment."""

    seconds: float
    bytes: int
    staging_bytes: int


class ModelPlan(Value):
    """Made by `redist.plan_model` or `ModelPlan.load`. Plans that do the same are equal.

    `rounds` is their number, and `cluster` prices them.
    """

    cluster: Cluster
    staging_limit: int | None
    rounds: int
    _groups: tuple[Group, ...]
    _boxes: tuple[Boxes, ...]
    _moves: Moves

    def __init__(self) -> None:
        raise TypeError("make a ModelPlan with redist.plan_model, ModelPlan.load or ModelPlan.from_dict")

    @classmethod
    def _made(
        cls,
        groups: tuple[Group, ...],
        boxes: tuple[Boxes, ...],
        moves: Moves,
        cluster: Cluster,
        limit: int | None,
    ) -> ModelPlan:
        plan = object.__new__(cls)
        rounds = int(moves.round.max(initial=-1)) + 1
        plan.__dict__.update(
            _groups=groups, _boxes=boxes, _moves=moves, cluster=cluster, staging_limit=limit, rounds=rounds
        )
        return plan

    @cached_property
    def _key(self) -> tuple[int]:  # type: ignore[override]
        """A digest of what the plan does, which is the same in every process."""
        digest = hashlib.blake2b(repr(self._groups).encode(), digest_size=32)
        for table in (*map(np.hstack, self._boxes), *self._moves):
            digest.update(repr(table.shape).encode() + table.astype("<i8").tobytes())
        return (int.from_bytes(digest.digest()),)

    @cached_property
    def _ranks(self) -> tuple[int, ...]:
        return tuple(sorted(ranks_of(end for group in self._groups for end in (group.source, group.target))))

    @property
    def tensors(self) -> Mapping[str, tuple[Layout, Layout, str]]:
        """Each name's source, target and dtype."""
        return MappingProxyType({name: group[1:] for group in self._groups for name in group.names})

    @cached_property
    def cost(self) -> ModelCost:
        moves, nbytes = self._moves, self._moves.sent_bytes(self._groups)
        order = np.argsort(moves.round, kind="stable")
        seconds = sum(
            self.cluster.seconds(
                pair_traffic(moves.sender[rows], moves.receiver[rows], nbytes[rows], self.cluster.domains)
            )
            for rows in np.split(order, np.flatnonzero(np.diff(moves.round[order])) + 1)
        )
        staged = staging(moves, self._groups).nbytes.max(initial=0)
        return ModelCost(float(seconds), int(nbytes.sum()), int(staged))

    @cached_property
    def floor(self) -> float:
        """Seconds that no plan among the model's ranks beats on this cluster, under any staging limit."""
        return model_floor(parcels_of(self._groups), self.cluster)

    def priced_on(self, cluster: Any) -> ModelPlan:
        """The same rounds, with the cost and floor of another cluster."""
        return self._made(
            self._groups, self._boxes, self._moves, checked_cluster(cluster), self.staging_limit
        )

    def verify(self) -> None:
        """Prove the plan right and within its staging limit, or raise WrongPlanError.

        The error names the tensor, the rank and the region; its `step` is the round.
        """
        verify_moves(self._groups, self._boxes, self._moves, self.staging_limit)

    def program(self, rank: int) -> tuple[Round, ...]:
        """What one rank does, round by round: what the back ends run."""
        return indexed_rounds(model_program(self, whole_number("rank", rank)), rank)

    def to_dict(self) -> dict[str, Any]:
        return model_to_dict(self._groups, self._boxes, self._moves, self.cluster, self.staging_limit)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> ModelPlan:
        """A saved plan, as it is: call `verify` to know that it is right."""
        return cls._made(*model_fields(record))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_text(path, json.dumps(self.to_dict(), separators=(",", ":")) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ModelPlan:
        records = list(read_records(path))
        if len(records) != 1:
            raise RedistError(
                f"{path}: the file holds {len(records)} plans; read each with ModelPlan.from_dict"
            )
        with located(records[0][0]):
            return cls.from_dict(records[0][1])

    def __str__(self) -> str:
        return model_text(self)

    def __repr__(self) -> str:
        return f"<ModelPlan of {len(self.tensors)} tensors in {self.rounds} rounds>"


def checked_cluster(cluster: Any) -> Cluster:
    if callable(cluster):
        raise RedistError("a cost function cannot price a model's rounds; give a cluster's name or file")
    return load_cluster(cluster)


def model_program(plan: ModelPlan, rank: int) -> Program:
    return rank_program(plan._groups, plan._boxes, plan._moves, plan.rounds, rank)


def model_ranks(plan: ModelPlan) -> tuple[int, ...]:
    return plan._ranks
