"""The globals and attributes that a function with a custom gradient shares with its partner, or leaves results in.

They are worked out once, from the source of the two and of the user's functions that they call.
"""

from __future__ import annotations

import ast
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from pullback import _core
from pullback.taichi._tracking import _sites
from pullback.taichi._tracking._known import is_library
from pullback.taichi._tracking._sites import UNKNOWN
from pullback.taichi._tracking._spread import ADDING_METHODS, Spread

_MAX_DEPTH = 3
_MAX_COMPARED = 64
_STORING_METHODS = (*ADDING_METHODS, "fill", "from_numpy", "from_torch")

# A root, and then the names of attributes and the keys of entries, each of those in a tuple.
_Path = tuple[Hashable, ...]
_Getter = Callable[[Sequence[Any]], Any]


def _step(value: Any, step: Hashable) -> Any:
    if isinstance(step, str):
        return _sites.attribute_of(value, step)
    return value.get(step[0], UNKNOWN) if isinstance(value, dict) and isinstance(step, tuple) else UNKNOWN


def _argument(position: int, arguments: Sequence[Any]) -> Any:
    return arguments[position] if position < len(arguments) else UNKNOWN


def _global(space: dict[str, Any], name: str, _: object) -> Any:
    return space.get(name, UNKNOWN)


def _contents(cell: types.CellType, _: object) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNKNOWN


class _Reading:
    """Of one function."""

    def __init__(self, function: Any, arguments: Sequence[Any]) -> None:
        self._arguments = arguments
        self._roots: dict[Hashable, _Getter] = {k: functools.partial(_argument, k) for k in range(len(arguments))}
        self._seen: set[types.CodeType] = set()
        # Each with its spelling.
        self.reads: dict[_Path, str] = {}
        self.results: dict[_Path, str] = {}
        self.stored_names: set[object] = set()
        self._spread = Spread()
        self.stores: list[tuple[_sites.Source, _Path, ast.AST, ast.AST]] = []
        self._read(function, [(k,) for k in range(len(arguments))], 0)
        for source, path, target, value in self.stores:
            if self._spread.reaches(source, value):
                self.results[path] = ast.unparse(target)

    def getter(self, path: _Path) -> _Getter:
        root, steps = self._roots[path[0]], path[1:]
        return (lambda given: functools.reduce(_step, steps, root(given))) if steps else root

    def value(self, path: _Path | None) -> Any:
        return UNKNOWN if path is None else self.getter(path)(self._arguments)

    def _outer_names(self, function: types.FunctionType, tree: ast.AST) -> dict[str, _Path]:
        code, space = function.__code__, function.__globals__
        names: dict[str, _Path] = {}
        named = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name)}
        for name in named.difference(code.co_varnames, code.co_cellvars):
            self._roots[id(space), name] = functools.partial(_global, space, name)
            names[name] = ((id(space), name),)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._roots[id(cell), name] = functools.partial(_contents, cell)
            names[name] = ((id(cell), name),)
        return names

    def _read(self, function: Any, given: Sequence[_Path | None], depth: int) -> None:
        # A kernel answers for what it captures.
        function = inspect.unwrap(function, stop=lambda each: isinstance(each, _core.Dispatcher))
        if not isinstance(function, types.FunctionType) or function.__code__ in self._seen or depth > _MAX_DEPTH:
            return
        code = function.__code__
        self._seen.add(code)
        if (
            (depth and is_library(code))
            or function.__module__.startswith("pullback.")
            or not (found := _sites.definition_of(code))
        ):
            return
        source, tree = found
        names = self._outer_names(function, tree)
        names |= {name: path for name, path in zip(code.co_varnames[: code.co_argcount], given, strict=False) if path}

        def path_of(node: ast.AST) -> _Path | None:
            if isinstance(node, ast.Attribute):
                return (owner := path_of(node.value)) and (*owner, node.attr)
            if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
                owner = path_of(node.value)
                return (*owner, (node.slice.value,)) if owner and isinstance(self.value(owner), dict) else None
            return names.get(node.id) if isinstance(node, ast.Name) else None

        for node in (each for part in _body_of(tree) for each in ast.walk(part)):
            path, user = path_of(node), source.parents[node]
            if isinstance(getattr(node, "ctx", None), ast.Store):
                self.stored_names.add(path[-1] if path else getattr(node, "attr", None))
            elif path and isinstance(getter := self.value(path), property):
                self._read(getter.fget, [path[:-1]], depth + 1)
            elif path and path_of(user) is None:
                self.reads[path] = ast.unparse(node)
            if isinstance(node, ast.Call) and (callee := path_of(node.func)) and callable(self.value(callee)):
                is_method = len(callee) > 1 and not isinstance(self.value(callee[:-1]), types.ModuleType | type)
                self._read(
                    self.value(callee), [*([callee[:-1]] if is_method else []), *map(path_of, node.args)], depth + 1
                )
            if _reads_derivative(node, lambda part: self.value(path_of(part))):
                self._spread.add(node, [source])
            for target, value in _stores_in(node):
                while isinstance(target, ast.Subscript) and path_of(target) is None:
                    target = target.value
                if path := path_of(target):
                    self.stores.append((source, path, target, value))
        if {"setattr", "vars", "__dict__"} & set(code.co_names):
            self.stored_names.add(UNKNOWN)


def _body_of(function: ast.FunctionDef | ast.Lambda) -> Sequence[ast.AST]:
    return function.body if isinstance(function.body, list) else [function.body]


def _reads_derivative(node: ast.AST, value_of: Callable[[ast.AST], Any]) -> bool:
    if isinstance(node, ast.Call) and isinstance(value_of(node.func), _core.Dispatcher):
        return True
    if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in ("to_numpy", "to_torch")):
        return bool(getattr(_sites.attribute_of(value_of(node.value), "_storage"), "needs_grad", False))
    return False


def _stores_in(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each target, with the value."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from ((each, node.value) for each in getattr(target, "elts", [target]))
    elif isinstance(node, ast.AugAssign):
        yield node.target, node.value
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _STORING_METHODS:
        yield from ((node.func.value, each) for each in node.args)


def _fingerprint(value: Any) -> Any:
    """A larger array is likely scratch, and a list a stack. Of those only the object itself must stay."""
    if isinstance(value, np.ndarray) and value.size <= _MAX_COMPARED:
        return value.tobytes()
    return repr(value) if type(value).__module__ == "pullback.taichi._values._matrix" else value


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, int | float | np.generic | str | bytes) and type(a) is type(b) and bool(a == b))


class PythonState:
    def __init__(self, function: Any, partner: Any, arguments: Sequence[Any]) -> None:
        """`arguments` are those of a first call, with its object."""
        forward, backward = _Reading(function, arguments), _Reading(partner, arguments)
        self.results = [(text, forward.getter(path)) for path, text in forward.results.items()]
        touched = forward.reads.keys() | (path for _, path, _, _ in forward.stores)
        # What the partner changes, it may be changing back. An argument itself is kept as it was.
        shared = {
            path: text
            for path, text in backward.reads.items()
            if path in touched
            and backward.stored_names.isdisjoint((UNKNOWN, *path))
            and not (isinstance(path[0], int) and (len(path) == 1 or isinstance(path[1], tuple)))
            and not (callable(value := backward.value(path)) or isinstance(value, types.ModuleType))
        }
        self._checks = {text: backward.getter(path) for path, text in shared.items()}
        # The small arrays and vectors among them, and what they held as the latest call began.
        values = {text: get(arguments) for text, get in self._checks.items()}
        self._contents = {text: UNKNOWN for text, value in values.items() if _fingerprint(value) is not value}
        # Those that a call has written, which the partner may work out again.
        self._scratch: set[str] = set()

    def note_start(self, arguments: Sequence[Any]) -> None:
        for text in self._contents:
            self._contents[text] = _fingerprint(self._checks[text](arguments))

    def read(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """What the partner must find."""
        for text, start in self._contents.items():
            if start is not UNKNOWN and not _is_same(start, _fingerprint(self._checks[text](arguments))):
                self._scratch.add(text)
        return tuple(_fingerprint(get(arguments)) for get in self._checks.values())

    def find_change(self, arguments: Sequence[Any], before: tuple[Any, ...]) -> str | None:
        for (text, get), old in zip(self._checks.items(), before, strict=True):
            if (
                (new := get(arguments)) is not old
                and text not in self._scratch
                and not _is_same(_fingerprint(new), old)
            ):
                return text
        return None
