"""Tensors whose values give away where each element came from, and what became of each term."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from redist.base.dtypes import KIND, identity, numpy_dtype
from redist.simulator.run import COMBINE

_MOST_SYMBOLS = 2**20


class Alphabet:
    """Values of a dtype, of both signs, far enough apart to be told from each other after rounding.

    A tensor's elements are numbered in base `len(symbols)`, with one probe for each digit.
    """

    def __init__(self, dtype: str, reduce: str, elements: int, *, exact: bool) -> None:
        self.dtype, self.kind = numpy_dtype(dtype), KIND[dtype]
        self.neutral = identity(reduce, dtype)
        epsilon = float(ml_dtypes.finfo(self.dtype).eps) if self.kind in ("float", "complex") else 0.0
        self.tolerance = 0.0 if exact else min(2 * epsilon, 0.3)
        if self.kind == "bool":
            self.symbols = np.array([~self.neutral, self.neutral])
        else:
            room = int(1 / (4 * epsilon)) if epsilon else 2 ** (8 * self.dtype.itemsize - 2)
            number = np.arange(max(2, min(room, elements, _MOST_SYMBOLS)))
            signed = (number // 2 + 2) * (1 - number % 2 * 2)
            self.symbols = (number + 2 if self.dtype.kind == "u" else signed).astype(self.dtype)
        self.digits = 1
        while len(self.symbols) ** self.digits < elements:
            self.digits += 1
        self.elements = elements

    def constant(self) -> np.ndarray:
        return np.full(self.elements, self.symbols[0])

    def digit(self, place: int) -> np.ndarray:
        base = len(self.symbols)
        return self.symbols[np.arange(self.elements) // base**place % base]

    def read(self, values: np.ndarray, factor: float) -> np.ndarray:
        """The number of the symbol that each value is `factor` times, or -1."""
        symbols = widened(self.symbols) * factor
        order = np.argsort(symbols.real)
        ranked = symbols.real[order].astype(np.float64)
        found = order[np.searchsorted((ranked[1:] + ranked[:-1]) / 2, values.real)]
        return np.where(self.agree(values, symbols[found]), found, -1)

    def precise(self, rng: np.random.Generator) -> np.ndarray:
        """Values that use every bit, which a trip through a narrower type would spoil."""
        if self.kind == "bool":
            return rng.random(self.elements) < 0.5
        if self.kind == "integer":
            return np.frombuffer(rng.bytes(self.elements * self.dtype.itemsize), self.dtype)
        real, imaginary = rng.uniform(1, 2, (2, self.elements))
        return (real + 1j * imaginary if self.kind == "complex" else real).astype(self.dtype)

    def crowded(self, rng: np.random.Generator, terms: int) -> np.ndarray:
        """All the terms, two of which have a value at each element. More could overflow or round."""
        values = np.full((terms, self.elements), self.neutral)
        first, element = rng.integers(terms, size=self.elements), np.arange(self.elements)
        values[first, element], values[(first + 1) % terms, element] = 2, 3
        if self.kind == "bool":
            values[first, element] = values[(first + 1) % terms, element] = self.symbols[0]
        return values

    def agree(self, got: np.ndarray, due: np.ndarray) -> np.ndarray:
        if not self.tolerance:
            return np.asarray(got == due)
        return np.isclose(got, due, rtol=self.tolerance, atol=0)


def widened(values: np.ndarray) -> np.ndarray:
    kind = KIND[values.dtype.name]
    return values.astype({"float": np.float64, "complex": np.complex128}.get(kind, values.dtype))


def combined(terms: Sequence[np.ndarray], reduce: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        total = functools.reduce(COMBINE["sum" if reduce == "mean" else reduce], map(widened, terms))
        return np.asarray(total / len(terms) if reduce == "mean" else total)
