"""Fills windows of the output in memory, by running the mapping's programs on what is read from the files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from redist.base.dtypes import ITEMSIZE, numpy_dtype
from redist.checkpoint.files import Extent
from redist.checkpoint.output import Tile, cut
from redist.checkpoint.reading import read_box
from redist.checkpoint.stored import Checkpoint, Shard
from redist.errors import RedistError
from redist.model.pieces import Resolved
from redist.model.stored import Conversion, StoredBox, tiled
from redist.program import Copy, Fill, Part, Program, Round, Work, whole
from redist.simulator.executor import execute

WINDOW_ELEMENTS = 2**21
_WINDOW, _READ = "window", "read"


class Overlap(NamedTuple):
    """Two places that store the same elements of a tensor, and so must hold the same bytes."""

    name: str
    dtype: str
    first: Shard
    second: Shard


class Filling:
    """Making one proves that the shards cover each source, and that the mapping fills each target once."""

    def __init__(self, checkpoint: Checkpoint, mapping: Resolved) -> None:
        self._tensors, self._mapping = checkpoint.tensors, mapping
        self._extents: list[tuple[Extent, str]] = []  # a buffer's name is its place in this list
        self._sources: dict[str, dict[str, None]] = defaultdict(dict)
        for piece in mapping.pieces:
            if piece.source is not None and not piece.is_scales:
                self._sources[piece.target][piece.source] = None
        self.overlaps: list[Overlap] = []
        unused = set(mapping.unused)
        stored = {name: self._tiled(checkpoint, name) for name in mapping.sources if name not in unused}
        self._conversion = Conversion(mapping, stored, WINDOW_ELEMENTS)

    def _tiled(self, checkpoint: Checkpoint, name: str) -> list[StoredBox]:
        shape, dtype, shards = checkpoint.tensors[name]
        boxes = [_box(shard, str(number)) for number, shard in enumerate(shards, len(self._extents))]
        self._extents += [(shard.extent, dtype) for shard in shards]
        try:
            boxes, repeats = tiled(shape, boxes)
        except RedistError as error:
            raise RedistError(
                f"{checkpoint.folder.path}: {name}: {error}; {checkpoint.cause_of_holes}"
            ) from None
        self.overlaps += [Overlap(name, dtype, self._shard(a), self._shard(b)) for a, b in repeats]
        return boxes

    def _shard(self, part: Part) -> Shard:
        extent, _ = self._extents[int(part.buffer)]
        return Shard(extent, (0,) * len(part.shape), part.shape, part.offset, part.strides)

    def windows(self, tile: Tile) -> Iterator[Tile]:
        quantisation = self._mapping.quantised.get(tile.target)
        rows = quantisation.block[-2] if quantisation and len(tile.shape) > 1 else 1
        for window in cut(tile, WINDOW_ELEMENTS * ITEMSIZE[tile.dtype], rows):
            for box in window.boxes if quantisation else ():
                self._conversion.check_blocks(tile.target, box.start, box.shape)
            yield window

    def extents(self, name: str) -> list[Extent]:
        """Where the sources of a target lie."""
        return [shard.extent for source in self._sources[name] for shard in self._tensors[source].shards]

    def filled(self, window: Tile) -> np.ndarray:
        """The window's bytes."""
        arrays = {_WINDOW: np.empty(window.nbytes // ITEMSIZE[window.dtype], numpy_dtype(window.dtype))}
        if window.constant is not None:
            arrays[_WINDOW][...] = window.constant
        for box in window.boxes:
            program = self._conversion.program(window.target, _box(box, _WINDOW))
            for work in program.rounds[0].work:
                if rest := self._after_reading(work, arrays):
                    execute({0: Program(program.buffers, (Round(work=(rest,)),))}, {0: arrays})
            arrays = {_WINDOW: arrays[_WINDOW]}
        return arrays[_WINDOW].view(np.uint8)

    def _after_reading(self, work: Work, arrays: dict[str, np.ndarray]) -> Work | None:
        """Reads what some work needs from a file, and gives what is left to do with it in memory."""
        if isinstance(work, Fill):
            return work
        source: Part = work.source  # type: ignore[union-attr]
        (extent, dtype), window = self._extents[int(source.buffer)], arrays[_WINDOW]
        if isinstance(work, Copy) and not source.scales and numpy_dtype(dtype) == window.dtype:
            offset, steps = (
                work.target.offset * window.itemsize,
                [n * window.itemsize for n in work.target.strides],
            )
            place = np.ndarray(work.target.shape, window.dtype, window.view(np.uint8), offset, steps)
            read_box(extent, source.offset, source.strides, place)
            return None
        arrays[_READ] = np.empty(source.shape, numpy_dtype(dtype))
        read_box(extent, source.offset, source.strides, arrays[_READ])
        read = whole(_READ, source.shape)._replace(dtype=source.dtype, scales=source.scales)
        return work._replace(source=read)  # type: ignore[call-arg]


def _box(shard: Shard, buffer: str) -> StoredBox:
    return StoredBox(shard.start, Part(buffer, shard.offset, shard.shape, shard.strides))
