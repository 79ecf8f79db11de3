"""One rank's part in one step, as point-to-point messages. This runs every operator on every dtype."""

from __future__ import annotations

from typing import NamedTuple

import torch

from redist.ops import Action, Message
from redist.torch.arithmetic import combine, identity_bits, plain_dtype
from redist.torch.groups import Ranks, group_of
from redist.torch.wire import Parcel, fits, packed, post, unpadded, wait


class Setting(NamedTuple):
    """What all steps of a run share. Between steps, buffers have the plain dtype of `dtype`'s size."""

    ranks: Ranks  # all that take part in the plan
    dtype: torch.dtype
    backend: str
    device: torch.device
    wire: torch.device

    def empty(self, shape: tuple[int, ...] | int, device: torch.device | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=plain_dtype(self.dtype), device=device or self.device)

    def combine(self, action: Action, terms: list[torch.Tensor], out: torch.Tensor) -> None:
        typed = [term.to(out.device).view(self.dtype) for term in terms]
        combine(typed, action.reduce or "sum", action.scale, out.view(self.dtype))

    def post(self, sends: list[Parcel], receives: list[Parcel]) -> list[torch.distributed.Work]:
        return post(group_of(self.ranks, self.wire), sends, receives) if sends or receives else []


def is_box(message: Message) -> bool:
    """Whether indexing by the message gives a view."""
    return all(type(side) is slice for side in message.index)


def move(action: Action, old: torch.Tensor, new: torch.Tensor, setting: Setting) -> None:
    """Any step that reduces nothing."""
    if action.fill:
        new.fill_(identity_bits(action.fill, setting.dtype))
    receives, staged = [], []
    for message in action.receives:
        if message.peer == action.rank:
            continue
        if is_box(message) and fits(place := new[message.index], action.padded, setting.wire):
            receives.append((message.peer, place.view(-1)))
        else:
            flat = setting.empty(max(message.elements, action.padded), setting.wire)
            receives.append((message.peer, flat))
            staged.append((message, flat))
    sends = _outgoing(action, old, setting)
    works = setting.post(sends, receives)
    for taken, put in zip(_own(action, action.sends), _own(action, action.receives)):
        new[put.index] = old[taken.index]
    wait(works)
    for message, flat in staged:
        new[message.index] = unpadded(flat, message.shape).to(setting.device)
    if action.scale != 1:
        setting.combine(action, [new], new)


def reduce_scatter(action: Action, old: torch.Tensor, new: torch.Tensor, setting: Setting) -> None:
    inbox: dict[int, torch.Tensor] = {}
    for peer in action.group:
        if peer != action.rank:
            in_place = not inbox and fits(new, action.padded, setting.wire)  # the first or second term
            inbox[peer] = new.view(-1) if in_place else setting.empty(action.padded, setting.wire)
    sends = _outgoing(action, old, setting)
    wait(setting.post(sends, list(inbox.items())))
    terms = {peer: unpadded(flat, new.shape) for peer, flat in inbox.items()}
    terms[action.rank] = old[_own(action, action.sends)[0].index].reshape(new.shape)
    setting.combine(action, [terms[peer] for peer in action.group], new)


def all_reduce(action: Action, old: torch.Tensor, new: torch.Tensor, setting: Setting) -> None:
    whole = new.view(-1) if new.device == setting.wire else setting.empty(new.numel(), setting.wire)
    reduce = _reduce_in_pair if len(action.group) == 2 else _reduce_in_shares
    reduce(action, packed(old, 0, setting.wire), whole, setting)
    if new.device != setting.wire:
        new.view(-1).copy_(whole)


def _reduce_in_pair(action: Action, tile: torch.Tensor, whole: torch.Tensor, setting: Setting) -> None:
    """Two ranks swap their tiles, which sends the same bytes in one round."""
    peer = sum(action.group) - action.rank
    wait(setting.post([(peer, tile)], [(peer, whole)]))
    setting.combine(action, [whole if member == peer else tile for member in action.group], whole)


def _reduce_in_shares(action: Action, tile: torch.Tensor, whole: torch.Tensor, setting: Setting) -> None:
    """Each member reduces one share of the tile and hands it round."""
    given, shares = (dict(zip(action.group, flat.tensor_split(len(action.group)))) for flat in (tile, whole))
    mine = shares.pop(action.rank)
    # Terms wait in the shares of the result that are still to come.
    inbox = {
        peer: share[: len(mine)] if len(share) >= len(mine) else torch.empty_like(mine)
        for peer, share in shares.items()
    }
    wait(setting.post([(peer, given[peer]) for peer in shares], list(inbox.items())))
    setting.combine(action, [inbox.get(peer, given[peer]) for peer in action.group], mine)
    wait(setting.post([(peer, mine) for peer in shares], list(shares.items())))


def _own(action: Action, messages: tuple[Message, ...]) -> list[Message]:
    return [message for message in messages if message.peer == action.rank]


def _outgoing(action: Action, old: torch.Tensor, setting: Setting) -> list[Parcel]:
    """What goes to other ranks; a box for several of them is packed once."""
    flats: dict[object, torch.Tensor] = {}
    sends = []
    for message in action.sends:
        if message.peer != action.rank:
            key = tuple([(s.start, s.stop) for s in message.index]) if is_box(message) else id(message)
            if key not in flats:
                flats[key] = packed(old[message.index], action.padded, setting.wire)
            sends.append((message.peer, flats[key]))
    return sends
