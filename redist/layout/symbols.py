"""Sizes that are sympy expressions."""

from __future__ import annotations

import ast
import operator
from typing import Any

from redist.errors import RedistError, shown, whole_number

MAX_EXPRESSION_LENGTH = 200
MAX_TERMS = 32  # when multiplied out
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def as_size(value: Any) -> Any:
    """A dimension's size as an int, or as a polynomial in plain symbols, which are known by name alone."""
    if not isinstance(value, str) and not hasattr(value, "free_symbols"):
        return whole_number("a dimension's size", value)
    text = str(value).strip()
    if text.isascii() and text.isdigit() and len(text) < 20:
        return int(text)
    try:
        if len(text) > MAX_EXPRESSION_LENGTH:
            raise ValueError
        tree = ast.parse(text, mode="eval").body  # sympify would run the text as code
        if _terms(tree) > MAX_TERMS:
            raise ValueError
        size = _evaluate(tree)
        if not size.free_symbols:
            return whole_number("a dimension's size", size)
        if size.is_polynomial() and len(str(size := size.factor())) <= MAX_EXPRESSION_LENGTH:
            return size
    except (SyntaxError, ValueError):
        pass
    raise RedistError(
        f"cannot use {shown(value)} as a size; give a whole number, or a short sum or product of names "
        "and numbers, such as 2*batch*(seq + 1)"
    )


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
        case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if power <= 4 and "**" not in ast.unparse(
            left
        ):
            return _evaluate(left) ** power
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
    raise ValueError
