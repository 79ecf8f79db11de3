"""Patterns of tensor names: `*` is any text, `{q,k,v}` one of several, and `{0..39}` a range of numbers."""

from __future__ import annotations

import fnmatch
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from redist.errors import RedistError, shown

MAX_NAMES = 2**20
_BRACES = re.compile(r"\{([^{}]*)\}")


def spelled_out(pattern: Any) -> list[str]:
    """A pattern with each choice of its braces written in."""
    if not isinstance(pattern, str):
        raise RedistError(f"a pattern must be text, not {shown(pattern)}")
    choices: list[Sequence[object]] = []
    for number, text in enumerate(_BRACES.split(pattern)):
        if "{" in text or "}" in text:
            raise RedistError(f"the pattern {shown(pattern)} has nested or unmatched braces")
        if number % 2 == 0:
            choices.append([text])
        elif ends := re.fullmatch(r" *([0-9]{1,9}) *\.\. *([0-9]{1,9}) *", text):
            choices.append(range(int(ends[1]), int(ends[2]) + 1))
        elif ".." in text:
            raise RedistError(f"the pattern {shown(pattern)} has a broken range; write it as {{0..39}}")
        else:
            choices.append([choice.strip() for choice in text.split(",")])
    if not 0 < math.prod(map(len, choices)) <= MAX_NAMES:
        raise RedistError(f"the pattern {shown(pattern)} must stand for 1 to {MAX_NAMES:,} names")
    return ["".join(map(str, parts)) for parts in itertools.product(*choices)]


def first_matches(rules: Mapping[str, Any], names: Sequence[str]) -> dict[str, str]:
    """The first pattern that matches each name. Every name needs one, and every pattern a name."""
    uncovered, chosen, idle = dict.fromkeys(names), {}, []
    for pattern in rules:
        before = len(uncovered)
        for spelling in spelled_out(pattern):
            if "*" in spelling:
                matched = [name for name in uncovered if spelling.partition("*")[0] in name]
                glob = re.compile(fnmatch.translate(re.sub(r"([?\[])", r"[\1]", spelling)))
                matched = list(filter(glob.match, matched))
            else:
                matched = [spelling] * (spelling in uncovered)
            for name in matched:
                chosen[name] = pattern
                del uncovered[name]
        idle += [pattern] * (len(uncovered) == before and pattern != "*")
    if uncovered:
        others = f" and {len(uncovered) - 1:,} more" if len(uncovered) > 1 else ""
        raise RedistError(f"no rule covers {next(iter(uncovered))!r}{others}; add a pattern that matches")
    if idle:
        raise RedistError(
            f"the pattern {idle[0]!r} is the first match of no tensor; correct, move or remove it"
        )
    return chosen
