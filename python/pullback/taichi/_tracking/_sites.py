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

UNKNOWN: Any = object()

_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first. The Python functions of NumPy and PyTorch only pass a call on."""
    return (each for each in frames(frame) if not module_of(each).startswith(("pullback.", "numpy.", "torch.")))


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


@functools.lru_cache(maxsize=4096)
def _locate(file: str, code: CodeType, instruction: int) -> tuple[Source, ast.AST] | None:
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), instruction // 2, None))
    source = _parse("".join(linecache.getlines(file)))
    if source is None:
        return None
    found = [
        node
        for node in source.parents
        if isinstance(node, ast.expr | ast.AugAssign)
        and (node.end_lineno, node.end_col_offset) == (end_line, end_column)
    ]
    # The call of a method on a later line starts at the method's name.
    exact = [node for node in found if (node.lineno, node.col_offset) == (line, column)]
    calls = [node for node in found if isinstance(node, ast.Call) and node.func.end_lineno == line]
    return next(((source, node) for node in exact + calls), None)


@functools.lru_cache(maxsize=4096)
def mentions(scope: ast.AST, text: str) -> list[ast.expr]:
    """Wherever a name, or a chain of attributes, stands in a scope."""
    return [node for node in ast.walk(scope) if isinstance(node, ast.Name | ast.Attribute) and spell(node) == text]


@functools.lru_cache(maxsize=4096)
def stores_of(scope: ast.AST, attribute: str) -> list[ast.Attribute]:
    found = (node for node in ast.walk(scope) if isinstance(node, ast.Attribute))
    return [node for node in found if node.attr == attribute and isinstance(node.ctx, ast.Store)]


def spell(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = spell(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def parameters_of(scope: ast.AST) -> set[str]:
    arguments = getattr(scope, "args", None)
    return set() if arguments is None else {each.arg for each in ast.walk(arguments) if isinstance(each, ast.arg)}


@dataclasses.dataclass
class Site:
    frame: FrameType
    source: Source
    node: ast.AST

    @staticmethod
    def of(frame: FrameType) -> Site | None:
        """None if the source is not to be had."""
        found = _locate(frame.f_code.co_filename, frame.f_code, frame.f_lasti)
        return found and Site(frame, *found)

    @functools.cached_property
    def scope(self) -> ast.AST:
        return self.source.scope_of(self.node)

    @functools.cached_property
    def _locals(self) -> dict[str, Any]:
        names = self.frame.f_locals
        # A comprehension may have a frame of its own.
        for inner in itertools.takewhile(lambda each: each.f_code.co_name in _COMPREHENSIONS, frames(self.frame)):
            names = (inner.f_back.f_locals if inner.f_back else {}) | names
        return names

    def is_global(self, name: str) -> bool:
        return isinstance(self.scope, ast.Module) or name not in (
            *self._code.co_varnames,
            *self._code.co_cellvars,
            *self._code.co_freevars,
        )

    @property
    def is_in_script(self) -> bool:
        """Otherwise other cells of a notebook, or other modules, may use its globals."""
        names = self.frame.f_globals
        return names.get("__name__") == "__main__" and names.get("__file__") == self._code.co_filename

    def is_of_outer_function(self, name: str) -> bool:
        return name in self._code.co_freevars

    @functools.cached_property
    def _code(self) -> CodeType:
        return next(each.f_code for each in frames(self.frame) if each.f_code.co_name not in _COMPREHENSIONS)

    def resolve(self, node: ast.AST) -> Any:
        """The value of a name or a chain of attributes, without running any code."""
        if isinstance(node, ast.Attribute):
            owner = self.resolve(node.value)
            if isinstance(owner, types.ModuleType) and owner.__name__.partition(".")[0] == "numpy":
                return getattr(owner, node.attr, UNKNOWN)
            return UNKNOWN if owner is UNKNOWN else inspect.getattr_static(owner, node.attr, UNKNOWN)
        if not isinstance(node, ast.Name):
            return UNKNOWN
        spaces = self._locals, self.frame.f_globals, self.frame.f_builtins
        return next((space[node.id] for space in spaces if node.id in space), UNKNOWN)


def caller() -> FrameType | None:
    return next(user_frames(sys._getframe()), None)


def show(frame: FrameType | None) -> str:
    """As in a traceback."""
    if frame is None:
        return ""
    file = frame.f_code.co_filename
    text = linecache.getline(file, frame.f_lineno).strip()
    shown = f'  File "{file}", line {frame.f_lineno}' + (text and f"\n    {text}")
    return shown.encode(errors="replace").decode()
