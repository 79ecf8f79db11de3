"""Which tensors the output has, what each is made of, and which ranks hold which parts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from redist.checkpoint.files import Extent
from redist.checkpoint.formats import mindspore
from redist.checkpoint.options import Options
from redist.checkpoint.output import Files, Tile, whole_tile
from redist.checkpoint.stored import Checkpoint
from redist.errors import RedistError
from redist.model.mapping import resolve
from redist.model.pieces import Resolved, Tensor


class Target(NamedTuple):
    """`files` go beside the tensors' own."""

    mapping: Resolved
    ranks: list[list[Tile]]
    files: Files
    notes: list[str]


def target_of(
    checkpoint: Checkpoint, names: Sequence[str], options: Options, config: Extent | None
) -> Target:
    if options.recipe is not None:
        raise RedistError(f"unknown recipe {options.recipe!r}")
    mapping = resolve(_sources(checkpoint, names), options.rules, dtype=options.dtype)
    if not mapping.targets:
        raise RedistError("the rules leave no tensor to write")
    if options.target_strategy is None:
        return Target(mapping, [whole_tiles(mapping)], {}, _cast_notes(mapping))
    strategies = mindspore.Strategies(options.target_strategy)
    return Target(
        mapping,
        mindspore.rank_tiles(mapping.targets, strategies),
        strategies.as_files(),
        _cast_notes(mapping),
    )


def unchanged(checkpoint: Checkpoint, names: Iterable[str]) -> Resolved:
    return resolve(_sources(checkpoint, names))


def whole_tiles(mapping: Resolved) -> list[Tile]:
    return [whole_tile(name, dtype, shape) for name, (shape, dtype) in mapping.targets.items()]


def _sources(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, Tensor]:
    return {name: Tensor(*checkpoint.tensors[name][:2]) for name in names}


def _cast_notes(mapping: Resolved) -> list[str]:
    for source, _, target, _, is_scales in mapping.pieces:
        had = "" if source is None or is_scales else mapping.sources[source].dtype
        if had.startswith("float8") and had != mapping.targets[target].dtype:
            return [f"Float8 tensors such as {source} were cast as they are, not multiplied by any scales."]
    return []
