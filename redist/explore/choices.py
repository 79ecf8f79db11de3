"""Sympy's Max and Min over quantities that are never negative.

Left to itself, sympy spends seconds on trying to order their arguments each time one is rebuilt.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any


def is_choice(expression: Any) -> bool:
    import sympy

    return isinstance(expression, sympy.Max | sympy.Min)


def larger(first: Any, second: Any) -> Any:
    return _choice("Max", first, second)


def smaller(first: Any, second: Any) -> Any:
    return _choice("Min", first, second)


def _choice(kind: str, *options: Any) -> Any:
    """One option, where it is plainly the right one: where their difference has terms of one sign."""
    import sympy

    first, second = map(sympy.sympify, options)
    if not (difference := first - second).has(sympy.Max, sympy.Min, sympy.ceiling):
        signs = {bool(number > 0) for number in difference.expand().as_coefficients_dict().values()}
        if len(signs) < 2:
            return first if (True in signs) == (kind == "Max") else second
    return getattr(sympy, kind)(first, second, evaluate=False)


def rebuilt(expression: Any, replace: Callable[[Any], Any]) -> Any:
    """An expression with each part put through `replace`, which returns None for those that stay."""
    import sympy

    if (other := replace(expression)) is not None:
        return sympy.sympify(other)
    parts = [rebuilt(part, replace) for part in expression.args]
    if is_choice(expression):
        return functools.reduce(functools.partial(_choice, type(expression).__name__), parts)
    return expression.func(*parts) if parts else expression


def substituted(expression: Any, values: Mapping[Any, Any]) -> Any:
    return rebuilt(expression, values.get)


def decided(expression: Any, values: Mapping[Any, Any]) -> Any:
    """An expression with each Max and Min replaced by the argument that it picks at these values."""

    def pick(part: Any) -> Any:
        if not is_choice(part):
            return None
        value = substituted(part, values)
        return decided(min(part.args, key=lambda arg: abs(substituted(arg, values) - value)), values)

    return rebuilt(expression, pick)
