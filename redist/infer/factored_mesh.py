"""Meshes cut into atoms: axes of prime size, split where the cluster's levels and the other mesh need."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from redist.cost.traffic import group_spreads
from redist.layout import Mesh, digits_of, rank_order
from redist.layout.mesh import Digit, boundaries, is_chain
from redist.ops import Groups

_FEW_ATOMS = 4  # up to here, atoms that straddle domains are tried one by one


def prime_factors(number: int) -> list[int]:
    factors, prime = [], 2
    while prime * prime <= number:
        while number % prime == 0:
            factors.append(prime)
            number //= prime
        prime += 1
    return factors + [number] * (number > 1)


def atoms_of(mesh: Mesh, other: Mesh, domains: Sequence[int]) -> tuple[Digit, ...]:
    """A mesh's atoms, major first. Two meshes get the same ones whenever they can."""
    strides = {1} | boundaries(mesh)
    theirs = sorted(boundaries(other)) if rank_order(other) == rank_order(mesh) else []
    common = [meet(a, b) for a in sorted(strides) for b in theirs for meet in (math.gcd, math.lcm)]
    for stride in (*theirs, *domains, *common):
        if stride not in strides and stride < mesh.size and is_chain([*strides, stride]):
            strides.add(stride)
    atoms = []
    for low, high in itertools.pairwise(sorted(strides)):
        for prime in prime_factors(high // low):
            atoms.append(Digit(low, prime))
            low *= prime
    return tuple(reversed(atoms))


class Frame:
    """The atoms that some layouts are written in. `meshes` lend them their names."""

    def __init__(self, meshes: Sequence[Mesh], atoms: tuple[Digit, ...], domains: tuple[int, ...]) -> None:
        self.meshes, self.mesh, self.atoms = meshes, meshes[0], atoms
        self.sizes = [size for _, size in atoms]
        self._subsets: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        order = rank_order(self.mesh)
        strides = {stride for stride, _ in atoms}
        # Aligned: each domain is exactly the ranks that some atoms span, so prices have closed forms.
        self.aligned = isinstance(order, range) and all(
            order.start % domain == 0 and (domain in strides or domain >= len(order)) for domain in domains
        )
        # An atom's level is the outermost that joins any two ranks along it.
        if self.aligned:
            self.levels = [sum([stride >= domain for domain in domains]) for stride, _ in atoms]
        else:
            spreads = [group_spreads(Groups(self.mesh, (atom,)), domains) for atom in atoms]
            self.levels = [max(sum(reach < spread[-1] for reach in spread) for spread in s) for s in spreads]
        # Atoms of one kind can stand in for each other. Kinds count from 1.
        traits = list(zip(self.levels, self.sizes) if self.aligned else atoms)
        self.kinds = [1 + traits.index(trait) for trait in traits]

    def subsets(self, atoms: Sequence[int]) -> list[tuple[int, ...]]:
        """Each way to take the first few of `atoms` of each level and size; the last way takes none."""
        subsets = self._subsets.get(key := tuple(atoms))
        if subsets is None:
            kinds: dict[object, tuple[int, ...]] = {}
            for atom in atoms:
                few = len(self.atoms) <= _FEW_ATOMS
                kind = self.kinds[atom] if few else (self.levels[atom], self.sizes[atom])
                kinds[kind] = (*kinds.get(kind, ()), atom)
            prefixes = [[same[:count] for count in range(len(same), -1, -1)] for same in kinds.values()]
            subsets = self._subsets[key] = [sum(choice, ()) for choice in itertools.product(*prefixes)]
        return subsets

    def atoms_in(self, mesh: Mesh, axes: Sequence[str]) -> list[int]:
        """The numbers of the atoms that make up some axes, major first."""
        return [
            atom
            for stride, size in map(digits_of(mesh).__getitem__, axes)
            for atom, digit in enumerate(self.atoms)
            if stride <= digit.stride < stride * size
        ]

    def groups(self, atoms: Sequence[int]) -> Groups:
        return Groups(self.mesh, tuple([self.atoms[atom] for atom in atoms]))
