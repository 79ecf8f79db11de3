"""Describes what programs may rely on. Run as a script in a release's checkout, it prints the stored form.

A name is a way to reach something, such as `redist.plan/cost/seconds`: each `/` is an attribute of a class,
or of what the annotations say is returned. So a class that is returned but not exported may be renamed.
"""

import argparse
import ast
import functools
import importlib
import inspect
import json
import re
import sys
from collections import deque
from unittest import mock

EDGES = "model testing testing.strategies torch jax mindspore hlo explore plot calibration checkpoint"
PROTOCOLS = ("__call__", "__iter__", "__len__", "__getitem__", "__contains__", "__enter__")


def is_ours(value):
    return inspect.isclass(value) and value.__module__.split(".")[0] == "redist"


@functools.cache
def members(cls):
    """Each public attribute: its function, or else its annotation and module."""
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        try:
            assigned = re.findall(
                r"\bself\.([a-z]\w*)(?=(?:, self\.\w+)*(?::[^=\n]+)? = )", inspect.getsource(base)
            )
        except OSError:
            assigned = []
        found |= dict.fromkeys([*assigned, *vars(base)], ("", base.__module__))
        found |= {name: (str(text), base.__module__) for name, text in inspect.get_annotations(base).items()}
        for name, value in vars(base).items():
            if getter := getattr(value, "fget", None) or getattr(value, "func", None):
                found[name] = (str(getter.__annotations__.get("return")), base.__module__)
            elif isinstance(value, classmethod | staticmethod) or inspect.isfunction(value):
                found[name] = getattr(base, name)
    return {name: value for name, value in found.items() if name[0] != "_" or name in PROTOCOLS}


def classes_behind(value):
    """The classes of ours that a class, a call or an attribute can give."""
    if inspect.isclass(value):
        return [value]
    if callable(value):
        value = str(inspect.signature(value).return_annotation), value.__module__
    if not isinstance(value, tuple):
        return []
    annotation, module = value
    known = (names_in(module).get(word) for word in re.findall(r"\w+", annotation))
    found = list(filter(is_ours, known))
    return [*found, *(cls for base in found for cls in descendants(base))]


@functools.cache
def names_in(module):
    """A module's names, with those that it imports only for its annotations."""
    found = dict(vars(sys.modules[module]))
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[module]))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("redist"):
            for alias in node.names:
                if (name := alias.asname or alias.name) not in found:
                    found[name] = getattr(importlib.import_module(node.module), alias.name, None)
    return found


def descendants(base):
    return [cls for child in filter(is_ours, base.__subclasses__()) for cls in (child, *descendants(child))]


def reached(name):
    """All that a name stands for today."""
    path, *attributes = name.split("/")
    module, _, exported = path.rpartition(".")
    module = importlib.import_module(module)
    values = [getattr(module, exported)] if exported in module.__all__ else []
    for attribute in attributes:
        tables = [members(cls) for value in values for cls in classes_behind(value)]
        values = [table[attribute] for table in tables if attribute in table]
    return values


def parameters(value):
    """Each parameter as `name kind default`, or None for what is not called."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        " ".join([p.name, p.kind.name.lower(), *([] if p.default is p.empty else [repr(p.default)])])
        for p in found
        if p.name[0] != "_" and p.name != "self"
    ]


def names():
    modules = ["redist", *(f"redist.{edge}" for edge in EDGES.split())]
    modules = [importlib.import_module(name) for name in modules if importlib.util.find_spec(name)]
    waiting = deque((f"{m.__name__}.{name}", getattr(m, name)) for m in modules for name in m.__all__)
    exported, seen, found = {value for _, value in waiting if is_ours(value)}, set(), {}
    while waiting:
        name, value = waiting.popleft()
        found.setdefault(name, parameters(value))
        for cls in classes_behind(value):
            if cls not in seen and (cls is value or cls not in exported):
                seen.add(cls)
                waiting.extendleft((f"{name}/{key}", member) for key, member in members(cls).items())
    return found


def commands():
    """Each command's arguments, under their flag or their position."""
    from redist.cli import main

    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = StopIteration
        try:
            main([])
        except StopIteration:
            parser = parse.call_args.args[0]
    found = {}
    for command, subparser in parser._subparsers._group_actions[0].choices.items():
        positional = [action for action in subparser._actions if not action.option_strings]
        for action in subparser._actions:
            for flag in action.option_strings or [positional.index(action)]:
                found[f"{command} {flag}"] = {
                    "values": action.nargs,
                    "required": action.required and action.nargs != "*",
                    "default": action.default,
                    "choices": action.choices and list(action.choices),
                }
    return found


if __name__ == "__main__":
    for kind, table in (("name", names()), ("flag", commands())):
        for name, details in sorted(table.items()):
            print(json.dumps([kind, name, details]))
