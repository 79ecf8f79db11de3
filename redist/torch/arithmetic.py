"""Reductions and scaling for every dtype, rounded as the simulator rounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction

import torch

from redist.base.dtypes import dtype_name, identity

COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}
_PLAIN = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_NO_ARITHMETIC = (torch.uint16, torch.uint32, torch.uint64)
_BLOCK = 2**18  # elements converted at a time, so that the wide copies stay small


def plain_dtype(dtype: torch.dtype) -> torch.dtype:
    """A dtype of the same size that every copying kernel takes, and copies bit for bit."""
    return _PLAIN[dtype.itemsize]


def identity_bits(reduce: str, dtype: torch.dtype) -> int | complex:
    return identity(reduce, dtype_name(dtype)).view(dtype_name(plain_dtype(dtype))).item()


def combine(terms: Sequence[torch.Tensor], reduce: str, scale: Fraction, out: torch.Tensor) -> None:
    """Write `scale` times the terms' reduction, in order, to `out`, which may be one of the first two."""
    narrow = out.is_floating_point() and out.itemsize < 4
    rounds_once = out.itemsize == 2 and len(terms) == 2 and scale == 1
    if not (out.dtype in _NO_ARITHMETIC or (narrow and not rounds_once)):
        _fold(terms, reduce, scale, out)
    elif out.numel() > _BLOCK:
        longest = out.shape.index(max(out.shape))
        for half, *halves in zip(*(tensor.chunk(2, longest) for tensor in (out, *terms))):
            combine(halves, reduce, scale, half)
    elif narrow:
        wide = [term.float() for term in terms]
        out.copy_(_fold(wide, reduce, scale, wide[0]))
    else:
        # Signed integers wrap as unsigned ones do, and sort as they do once the top bit is flipped.
        signed = plain_dtype(out.dtype)
        flip = torch.iinfo(signed).min if reduce in ("max", "min") else 0
        flipped = [term.view(signed) ^ flip for term in terms]
        torch.bitwise_xor(_fold(flipped, reduce, scale, flipped[0]), flip, out=out.view(signed))


def _fold(terms: Sequence[torch.Tensor], reduce: str, scale: Fraction, out: torch.Tensor) -> torch.Tensor:
    total, *others = terms
    for term in others:
        total = COMBINE[reduce](total, term, out=out)
    if scale.numerator != 1:
        total = torch.mul(total, scale.numerator, out=out)
    if scale.denominator != 1:
        total = torch.div(total, scale.denominator, out=out)
    return out if total is out else out.copy_(total)
