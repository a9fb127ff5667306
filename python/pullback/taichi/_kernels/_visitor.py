"""The walk over a function's syntax tree: the names in scope, the current line, and where an error is shown."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pullback.taichi._base import _state
from pullback.taichi._base._errors import TaichiSyntaxError, as_compilation_error
from pullback.taichi._kernels._source import Source
from pullback.taichi._values import _matrix, _scalars
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._references import load
from pullback.taichi._values._structs import Struct

# What a construct is called, and what to write instead.
_REFUSED: dict[type, tuple[str, str]] = {
    ast.ClassDef: ("a class", "define it outside, with @ti.dataclass"),
    ast.Delete: ("`del`", "a name ends with its block"),
    ast.FunctionDef: ("a nested function", "define it outside, as a @ti.func"),
    ast.Global: ("`global`", "Python's variables are constants there, so keep what changes in a field"),
    ast.Import: ("`import`", "import outside the kernel"),
    ast.ImportFrom: ("`import`", "import outside the kernel"),
    ast.Lambda: ("`lambda`", "define a @ti.func outside"),
    ast.Match: ("`match`", "use `if` and `elif`"),
    ast.Nonlocal: ("`nonlocal`", "Python's variables are constants there, so keep what changes in a field"),
    ast.Raise: ("`raise`", "use `assert` with debug=True, or ti.static_assert"),
    ast.Try: ("`try`", "test the condition with `if`"),
}


def _refusal(node: ast.AST) -> Exception:
    spelling, cure = _REFUSED.get(type(node), (f"`{type(node).__name__.lower()}`", "do this in Python, outside"))
    return TaichiSyntaxError(f"{spelling} in a kernel is not supported; {cure}")


class Visitor:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.scopes: list[dict[str, Any]] = [{}]
        self._line = source.tree.lineno
        self._build = _state.build()
        self._builder = self._build.builder

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self.scopes.append({})
        try:
            with self._build.block():
                yield
        finally:
            self.scopes.pop()

    def scope_of(self, name: str) -> dict[str, Any] | None:
        for scope in self.scopes[::-1]:
            if name in scope:
                return scope
        return None

    def mark(self, line: int) -> None:
        self._line = line
        self._build.position = self.source.file, line
        self._builder.set_position(self.source.file, line, self.source.line(line).lstrip())

    def visit(self, node: ast.stmt | ast.expr) -> Any:
        """For an expression that names a place, gives a reference to it."""
        outer = self._line
        try:
            if node.lineno != outer or isinstance(node, ast.stmt):
                self.mark(node.lineno)
            method = getattr(self, "visit_" + type(node).__name__, None)
            if method is None:
                raise _refusal(node)
            result = method(node)
            if self._line != outer:
                self.mark(outer)
            return result
        except Exception as cause:
            raise self.blame(cause, node) from None

    def blame(self, cause: Exception, node: ast.stmt | ast.expr | ast.arg) -> Exception:
        """Adds the innermost node of each function on the way out."""
        error = as_compilation_error(cause)
        if getattr(error, "_blamed_by", None) is not self:
            error._places.append(self.source.show(node))
            error.__dict__["_blamed_by"] = self
        return error

    @contextlib.contextmanager
    def blaming(self, node: ast.stmt | ast.expr) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            raise self.blame(cause, node) from None

    def value(self, node: ast.expr) -> Any:
        result = self.visit(node)
        try:
            return load(result)
        except Exception as cause:
            raise self.blame(cause, node) from None

    def bind(self, target: ast.expr, value: Any, bind_one: Callable[[ast.expr, Any], None]) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            return bind_one(target, value)
        if not isinstance(value, (*_matrix.SEQUENCES, Matrix, Struct, range)) or len(value) != len(target.elts):
            raise ValueError(f"cannot unpack {_scalars.describe(value)} into {len(target.elts)} names")
        for part, member in zip(target.elts, value, strict=True):
            self.bind(part, member, bind_one)
        return None

    def give_name(self, target: ast.expr, value: Any) -> None:
        if not isinstance(target, ast.Name):
            raise TypeError("this target must be a plain name")
        self.scopes[-1][target.id] = value
