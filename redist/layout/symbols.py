"""Sizes that are sympy expressions."""

from __future__ import annotations

import ast
import operator
from functools import lru_cache
from typing import Any

from redist.errors import RedistError, shown, whole_number

MAX_EXPRESSION_LENGTH = 200
MAX_TERMS = 32  # when multiplied out
# The time to factor a sum grows steeply with its degree and, unless it is linear, with its names.
MAX_DEGREE_OF_SUM = MAX_NAMES_IN_SUM = 16
MAX_POWER = 64
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


def as_size(value: Any) -> Any:
    """A dimension's size as an int, or as a polynomial in plain symbols, which are known by name alone."""
    if not isinstance(value, str) and not hasattr(value, "free_symbols"):
        return whole_number("a dimension's size", value)
    text = str(value).strip()
    if text.isascii() and text.isdigit() and len(text) < 20:
        return int(text)
    try:
        size = _polynomial(text)
        # sympy writes its constants, such as oo and pi, as names.
        if isinstance(value, str) or {*map(str, size.free_symbols)} <= {*map(str, value.free_symbols)}:
            return size if size.free_symbols else whole_number("a dimension's size", size)
    except ZeroDivisionError:
        raise RedistError(f"the size {shown(value)} divides by zero; correct it") from None
    except (SyntaxError, ValueError):
        pass
    raise RedistError(
        f"cannot use {shown(value)} as a size; give a whole number, or a short sum or product of names "
        "and numbers, such as 2*batch*(seq + 1)"
    )


@lru_cache(maxsize=1024)
def _polynomial(text: str) -> Any:
    size = _evaluate(_short_tree(text))
    if not size.is_polynomial():
        raise ValueError
    size = size.factor()
    _short_tree(str(size))  # what is saved must load again
    return size


def _short_tree(text: str) -> ast.expr:
    """An expression that is quick to factor. sympify would run the text as code."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise ValueError
    tree = ast.parse(text, mode="eval").body
    if _terms(tree) > MAX_TERMS:
        raise ValueError
    _degree(tree)
    return tree


def _degree(node: ast.expr) -> int:
    """At most how many names multiply in one term. Raises if a sum or a power has too many."""
    match node:
        case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))):
            degree, limit = max(1, _degree(left)) * power, MAX_POWER
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            degree, limit = max(_degree(left), _degree(right)), MAX_DEGREE_OF_SUM
            if len({part.id for part in ast.walk(node) if isinstance(part, ast.Name)}) > MAX_NAMES_IN_SUM:
                limit = 1
        case ast.BinOp(left, _, right):
            return _degree(left) + _degree(right)
        case ast.UnaryOp(_, operand):
            return _degree(operand)
        case _:
            return int(isinstance(node, ast.Name))
    if degree > limit:
        raise ValueError
    return degree


def _terms(node: ast.expr) -> int:
    """At most how many terms an expression multiplies out to."""
    match node:
        case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))):
            return min(_terms(left), MAX_TERMS + 1) ** min(power, 8)
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return _terms(left) + _terms(right)
        case ast.BinOp(left, _, right):
            return _terms(left) * _terms(right)
        case ast.UnaryOp(_, operand):
            return _terms(operand)
    return 1


def _evaluate(node: ast.expr) -> Any:
    import sympy

    match node:
        case ast.Name(name):
            return sympy.Symbol(name)
        case ast.Constant(int(number)):
            return sympy.Integer(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))):
            return _evaluate(left) ** power
        case ast.BinOp(left, ast.Div(), right):
            if (divisor := _evaluate(right)).expand() == 0:
                raise ZeroDivisionError
            return _evaluate(left) / divisor
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
    raise ValueError
