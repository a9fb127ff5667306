"""The place in the user's source that a frame is running, and what its names stand for."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import itertools
import linecache
import sys
import types
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np

UNKNOWN: Any = object()

_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")
# The Python functions of NumPy and PyTorch only pass a call on.
PASSING_ON = ("pullback.", "numpy.", "torch.")
_MAX_PLACES = 4096
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    return (each for each in frames(frame) if not module_of(each).startswith(PASSING_ON))


def caller(frame: FrameType | None = None) -> FrameType | None:
    """The first of `user_frames`, by default from here."""
    frame = frame or sys._getframe(1)
    while frame is not None and module_of(frame).startswith(PASSING_ON):
        frame = frame.f_back
    return frame


def package_of(value: object) -> str:
    """The module that a function, a class or a module belongs to."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    return str(getattr(value, "__module__", None) or type(value).__module__)


@dataclasses.dataclass(eq=False)
class Source:
    """A file's syntax tree."""

    tree: ast.Module
    parents: dict[ast.AST, ast.AST]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next(each for each in self.ancestors(node) if isinstance(each, _SCOPES))


@functools.lru_cache(maxsize=32)
def _parse(text: str) -> Source | None:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None
    return Source(tree, {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)})


def _source_of(code: CodeType) -> Source | None:
    return _parse("".join(linecache.getlines(code.co_filename)))


@functools.lru_cache(maxsize=1024)
def definition_of(code: CodeType) -> tuple[Source, ast.FunctionDef | ast.Lambda] | None:
    if (source := _source_of(code)) is None:
        return None
    for node in source.parents:
        if isinstance(node, ast.FunctionDef | ast.Lambda) and getattr(node, "name", "<lambda>") == code.co_name:
            if code.co_firstlineno in (each.lineno for each in (node, *getattr(node, "decorator_list", ()))):
                return source, node
    return None


@dataclasses.dataclass(eq=False)
class Place:
    """What is known of one instruction before it runs."""

    source: Source
    node: ast.AST
    scope: ast.AST


def _locate(code: CodeType, instruction: int) -> Place | None:
    source = _source_of(code)
    if source is None or not hasattr(code, "co_positions"):
        return None
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), instruction // 2, None))
    found = [
        node
        for node in source.parents
        if isinstance(node, ast.expr | ast.AugAssign)
        and (node.end_lineno, node.end_col_offset) == (end_line, end_column)
    ]
    # The call of a method on a later line starts at the method's name.
    exact = [node for node in found if (node.lineno, node.col_offset) == (line, column)]
    calls = [node for node in found if isinstance(node, ast.Call) and node.func.end_lineno == line]
    return next((Place(source, node, source.scope_of(node)) for node in exact + calls), None)


# By the id of the code, since its hash takes as long as it is.
_places: dict[tuple[int, int], tuple[CodeType, Place | None]] = {}


def place_of(frame: FrameType) -> Place | None:
    """None if the source is not to be had."""
    code = frame.f_code
    if (known := _places.get(key := (id(code), frame.f_lasti))) is None:
        if len(_places) >= _MAX_PLACES:
            _places.clear()
        known = _places[key] = code, _locate(code, frame.f_lasti)
    return known[1]


@functools.lru_cache(maxsize=4096)
def mentions(scope: ast.AST, text: str) -> list[ast.expr]:
    """Wherever a name, or a chain of attributes, stands in a scope."""
    return [node for node in ast.walk(scope) if isinstance(node, ast.Name | ast.Attribute) and spell(node) == text]


@functools.lru_cache(maxsize=4096)
def stores_of(scope: ast.AST, attribute: str) -> list[ast.Attribute]:
    found = (node for node in ast.walk(scope) if isinstance(node, ast.Attribute))
    return [node for node in found if node.attr == attribute and isinstance(node.ctx, ast.Store)]


@functools.lru_cache(maxsize=1024)
def results_of(source: Source, function: ast.AST) -> list[ast.expr]:
    if isinstance(function, ast.Lambda):
        return [function.body]
    returns = (
        each for each in ast.walk(function) if isinstance(each, ast.Return) and source.scope_of(each) is function
    )
    return [each.value for each in returns if each.value is not None]


def spell(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = spell(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


@functools.lru_cache(maxsize=4096)
def parameters_of(scope: ast.AST) -> dict[str, ast.expr | None]:
    """In order, each with its default."""
    if (arguments := getattr(scope, "args", None)) is None:
        return {}
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults, *arguments.kw_defaults]
    named = zip(
        [*positional, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg], [*defaults, None, None], strict=True
    )
    return {each.arg: default for each, default in named if each is not None}


def attribute_of(owner: Any, name: str) -> Any:
    """As it is stored, without running any code."""
    kind = type(owner)
    if owner is UNKNOWN:
        return UNKNOWN
    if kind is types.ModuleType and owner.__name__.startswith("numpy"):
        return getattr(owner, name, UNKNOWN)
    if isinstance(owner, type):
        return inspect.getattr_static(owner, name, UNKNOWN)
    found = UNKNOWN
    for base in kind.__mro__:
        if (found := base.__dict__.get(name, UNKNOWN)) is not UNKNOWN:
            break
    if type(found) is types.MemberDescriptorType:
        return getattr(owner, name, UNKNOWN)
    if kind.__dictoffset__ == 0 or (found is not UNKNOWN and hasattr(type(found), "__set__")):
        return found
    return object.__getattribute__(owner, "__dict__").get(name, found)


class Site:
    """A place, while a frame is there."""

    __slots__ = ("_code", "_locals", "frame", "node", "place", "scope", "source")

    def __init__(self, frame: FrameType, place: Place) -> None:
        self.frame, self.place = frame, place
        self.source, self.node, self.scope = place.source, place.node, place.scope
        self._locals = frame.f_locals
        # A comprehension may have a frame of its own.
        while frame.f_code.co_name in _COMPREHENSIONS and frame.f_back is not None:
            frame = frame.f_back
            self._locals = {**frame.f_locals, **self._locals}
        self._code = frame.f_code

    @staticmethod
    def of(frame: FrameType | None) -> Site | None:
        place = frame and place_of(frame)
        return Site(frame, place) if frame and place else None

    def is_global(self, name: str) -> bool:
        code = self._code
        return isinstance(self.scope, ast.Module) or name not in code.co_varnames + code.co_cellvars + code.co_freevars

    @property
    def is_in_script(self) -> bool:
        """Otherwise other cells of a notebook, or other modules, may use its globals."""
        names = self.frame.f_globals
        return names.get("__name__") == "__main__" and names.get("__file__") == self._code.co_filename

    def is_of_outer_function(self, name: str) -> bool:
        return name in self._code.co_freevars

    def caller(self) -> Site | None:
        frame = next(each for each in frames(self.frame) if each.f_code is self._code).f_back
        return Site.of(frame and caller(frame))

    def is_called_by(self, function: Any) -> bool:
        """Whether to call it gives this site's function the same arguments."""
        if isinstance(function, type):
            function = attribute_of(function, "__init__")
        elif not hasattr(function, "__name__"):
            function = attribute_of(function, self._code.co_name)
        function = inspect.unwrap(function, stop=lambda each: getattr(each, "__code__", None) is self._code)
        return getattr(function, "__code__", None) is self._code

    def resolve(self, node: ast.AST) -> Any:
        """The value of a name, of an attribute or of a plain subscript, without running any of the user's code."""
        if type(node) is ast.Name:
            if (found := self._locals.get(node.id, UNKNOWN)) is UNKNOWN:
                found = self.frame.f_globals.get(node.id, UNKNOWN)
            return self.frame.f_builtins.get(node.id, UNKNOWN) if found is UNKNOWN else found
        if type(node) is ast.Attribute:
            return attribute_of(self.resolve(node.value), node.attr)
        return self._item(node) if type(node) is ast.Subscript else UNKNOWN

    def _key(self, node: ast.expr) -> Any:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -key if type(key := self._key(node.operand)) is int else UNKNOWN
        return node.value if isinstance(node, ast.Constant) else self.resolve(node)

    def _item(self, node: ast.Subscript) -> Any:
        owner = self.resolve(node.value)
        if type(owner) not in (list, tuple, dict, np.ndarray):
            return UNKNOWN
        parts = node.slice.elts if type(node.slice) is ast.Tuple else [node.slice]
        keys: list[Any] = list(map(self._key, parts))
        if not {int, str}.issuperset(map(type, keys)):
            return UNKNOWN
        try:
            # Of an array, even one number is a view.
            return (
                owner[(*keys, ...)] if type(owner) is np.ndarray else owner[keys[0] if len(keys) == 1 else tuple(keys)]
            )
        except (LookupError, TypeError, ValueError):
            return UNKNOWN


def line_of(frame: FrameType | None) -> tuple[str, int]:
    return ("", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def show(line: tuple[str, int] | None = None) -> str:
    """As in a traceback. The default is the caller's line."""
    file, number = line or line_of(caller())
    text = linecache.getline(file, number).strip()
    shown = f'  File "{file}", line {number}' + (text and f"\n    {text}")
    return shown.encode(errors="replace").decode() if file else ""
