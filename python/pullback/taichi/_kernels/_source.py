"""A function's syntax tree, and positions in it."""

from __future__ import annotations

import ast
import builtins
import contextlib
import types
import unicodedata
from collections.abc import Iterable
from typing import Any

from pullback.taichi._base import _missing_names
from pullback.taichi._base._errors import TaichiCompilationError
from pullback.taichi._kernels import _source_text


def _width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _blank_out(text: str, mark: str) -> str:
    """As wide on a terminal as `text`."""
    return mark * sum(map(_width, text))


class Source:
    def __init__(self, function: types.FunctionType) -> None:
        code = function.__code__
        self.function = function
        self.file = code.co_filename.encode(errors="backslashreplace").decode()
        found = _source_text.find(function)
        if found is None:
            raise TaichiCompilationError(
                f"cannot find the source of {function.__name__} in {self.file}, line {code.co_firstlineno}; a kernel "
                "is compiled from its text. Define it with `def` in a file that does not change while the program "
                "runs, in a notebook or at the prompt, or pipe the program into `python -m pullback.taichi -`"
            )
        self._lines, self.tree = found
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

    def line(self, number: int) -> str:
        return self._lines[number - 1].rstrip()

    def show(self, node: ast.stmt | ast.expr | ast.arg) -> str:
        """As in a Python traceback, with the node underlined."""
        # Columns count bytes. A tab's width depends on the terminal, so it is shown as a space.
        line = self.line(node.lineno).replace("\t", " ").encode()
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        before, marked = line[: node.col_offset].decode().lstrip(), line[node.col_offset : end].decode()
        return (
            f'  File "{self.file}", line {node.lineno}, in {self.function.__name__}\n'
            f"    {line.decode().lstrip()}\n"
            f"    {_blank_out(before, ' ')}{_blank_out(marked, '^')}"
        )

    def closure(self) -> dict[str, Any]:
        found = {}
        for name, cell in self._cells.items():
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
        return found

    def global_name_of(self, value: object) -> str | None:
        return next((name for name, other in list(self.function.__globals__.items()) if other is value), None)

    def lookup(self, name: str, local_names: Iterable[str] = ()) -> Any:
        """A name from outside the function, as it is now."""
        namespaces = [self.closure()] if name in self._cells else [self.function.__globals__, vars(builtins)]
        for namespace in namespaces:
            if name in namespace:
                return namespace[name]
        if name in self.function.__code__.co_varnames + self.function.__code__.co_cellvars:
            cure = " here; a name made inside `if` or `for` ends with that block, so create it before the block"
        else:
            cure = _missing_names.suggestion(name, [*local_names, *self._cells, *self.function.__globals__])
        raise NameError(f"name {name!r} is not defined{cure}")
