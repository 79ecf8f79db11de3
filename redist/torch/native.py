"""Steps as the back end's own collectives, for NCCL, whose rings and trees spare the slow links.

gloo offers the same three, but its all-gather copies the result once more, and its reduce-scatter is
an all-reduce that sends twice the bytes. NCCL's all-to-all is itself a batch of messages.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from redist.ops import Action, Message
from redist.torch.actions import Setting, is_box
from redist.torch.groups import group_of
from redist.torch.wire import as_bytes, fits, pack_into, packed, unpadded

Runner = Callable[[Action, torch.Tensor, torch.Tensor, Setting], None]

BACKENDS = {"nccl"}
_OPS = {"sum": "SUM", "prod": "PRODUCT", "max": "MAX", "min": "MIN"}
_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DTYPES |= {torch.int8, torch.uint8, torch.int32, torch.int64}


def native_runner(action: Action, setting: Setting) -> Runner | None:
    if setting.backend not in BACKENDS or len(action.group) < 2:
        return None
    if action.reduce in _OPS and setting.dtype in _DTYPES:
        return _all_reduce if action.op == "all_reduce" else _reduce_scatter
    return _all_gather if action.op == "concat" else None


def _all_gather(action: Action, old: torch.Tensor, new: torch.Tensor, setting: Setting) -> None:
    receives = sorted(action.receives, key=lambda message: message.peer)
    direct = _lie_in_rows(new, receives, action.padded)
    rows = new.view(-1) if direct else setting.empty(len(receives) * action.padded)
    tile = packed(old[action.sends[0].index], action.padded, setting.wire)  # all members want the same
    dist.all_gather_single(as_bytes(rows), as_bytes(tile), _group(action, setting))
    if not direct:
        for message, row in zip(receives, rows.view(len(receives), -1)):
            new[message.index] = unpadded(row, message.shape)


def _reduce_scatter(action: Action, old: torch.Tensor, new: torch.Tensor, setting: Setting) -> None:
    sends = sorted(action.sends, key=lambda message: message.peer)
    if _lie_in_rows(old, sends, action.padded):
        rows = old.view(-1)
    else:
        rows = setting.empty(len(sends) * action.padded)
        for message, row in zip(sends, rows.view(len(sends), -1)):
            pack_into(row, old[message.index])
    direct = fits(new, action.padded, setting.wire)
    row = new.view(-1) if direct else setting.empty(action.padded)
    typed = row.view(setting.dtype), rows.view(setting.dtype)
    dist.reduce_scatter_single(*typed, _op(action), _group(action, setting))
    if not direct:
        new.copy_(unpadded(row, new.shape))


def _all_reduce(action: Action, old: torch.Tensor, new: torch.Tensor, setting: Setting) -> None:
    dist.all_reduce(new.view(old.shape).copy_(old).view(setting.dtype), _op(action), _group(action, setting))


def _lie_in_rows(buffer: torch.Tensor, messages: Sequence[Message], padded: int) -> bool:
    """Whether the buffer is just the messages end to end, none of them short."""
    if not (
        buffer.is_contiguous() and buffer.numel() == len(messages) * padded and all(map(is_box, messages))
    ):
        return False
    parts = [buffer[message.index] for message in messages]
    return all(
        fits(part, padded, buffer.device) and part.storage_offset() == buffer.storage_offset() + row * padded
        for row, part in enumerate(parts)
    )


def _op(action: Action) -> dist.ReduceOp:
    return getattr(dist.ReduceOp, _OPS[str(action.reduce)] if action.scale == 1 else "AVG")


def _group(action: Action, setting: Setting) -> dist.ProcessGroup:
    return group_of(tuple(sorted(action.group)), setting.wire)
