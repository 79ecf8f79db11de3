"""Messages between ranks, copied only where the wire needs it."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist

Parcel = tuple[int, torch.Tensor]  # a peer, and a flat tensor on the wire's device


def fits(part: torch.Tensor, padded: int, wire: torch.device) -> bool:
    """Whether a message can be sent from, or received into, this very memory."""
    return part.is_contiguous() and part.numel() >= padded and part.device == wire


def packed(part: torch.Tensor, padded: int, wire: torch.device) -> torch.Tensor:
    if part.numel() >= padded and part.device == wire:
        return part.contiguous().view(-1)
    return pack_into(part.new_empty(max(part.numel(), padded), device=wire), part)


def pack_into(flat: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    unpadded(flat, part.shape).copy_(part)
    if len(flat) > part.numel():
        flat[part.numel() :].zero_()
    return flat


def unpadded(flat: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return flat[: math.prod(shape)].view(shape)


def as_bytes(flat: torch.Tensor) -> torch.Tensor:
    """Bytes are the one dtype that every back end carries."""
    dense = (
        flat if flat.stride() == (1,) else flat.as_strided(flat.shape, (1,))
    )  # a lone element's may differ
    return dense.view(torch.uint8)


def post(group: dist.ProcessGroup, sends: Iterable[Parcel], receives: Iterable[Parcel]) -> list[dist.Work]:
    """Start all the messages. The caller keeps the tensors alive until it has waited for the result."""
    # Sends go first: gloo's reading thread spins while data arrives on a socket that is being written.
    batch = [
        dist.P2POp(op, as_bytes(flat), peer, group)
        for op, parcels in ((dist.isend, sends), (dist.irecv, receives))
        for peer, flat in parcels
        if flat.numel()
    ]
    return dist.batch_isend_irecv(batch) if batch else []


def wait(works: Iterable[dist.Work]) -> None:
    for work in works:
        work.wait()
