"""A function's syntax tree, and positions in it."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import types
import unicodedata
import warnings
from typing import Any

from pullback.taichi._errors import TaichiCompilationError


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """By name and first line. The whole file is parsed, so that indentation and columns need no correction."""
    with warnings.catch_warnings():
        # Python gave its warnings about this text when it compiled it.
        warnings.simplefilter("ignore")
        module = ast.parse(text)
    return {
        (node.name, min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])): node
        for node in ast.walk(module)
        if isinstance(node, ast.FunctionDef)
    }


def _blank_out(text: str, mark: str) -> str:
    """As wide on a terminal as `text`."""
    return "".join(c if c == "\t" else mark * (2 if unicodedata.east_asian_width(c) in "WF" else 1) for c in text)


class Source:
    def __init__(self, function: types.FunctionType) -> None:
        code = function.__code__
        self.function = function
        self.file = code.co_filename.encode(errors="backslashreplace").decode()
        try:
            self._lines = inspect.findsource(code)[0]
            self.tree = _definitions("".join(self._lines))[code.co_name, code.co_firstlineno]
        except (OSError, KeyError, SyntaxError):
            raise TaichiCompilationError(
                f"cannot find the source of {function.__name__} in {self.file}, line {code.co_firstlineno}; "
                "define it with `def` in a file that does not change while the program runs"
            ) from None

    def line(self, number: int) -> str:
        return self._lines[number - 1].rstrip()

    def show(self, node: ast.stmt | ast.expr | ast.arg) -> str:
        """As in a Python traceback, with the node underlined."""
        line = self.line(node.lineno).encode()
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        before, marked = line[: node.col_offset].decode().lstrip(), line[node.col_offset : end].decode()
        return (
            f'  File "{self.file}", line {node.lineno}, in {self.function.__name__}\n'
            f"    {line.decode().lstrip()}\n"
            f"    {_blank_out(before, ' ')}{_blank_out(marked, '^')}"
        )

    def closure(self) -> dict[str, Any]:
        found = {}
        for name, cell in zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
        return found

    def lookup(self, name: str) -> Any:
        """A name from outside the function, as it is now."""
        function = self.function
        enclosed = name in function.__code__.co_freevars
        for namespace in [self.closure()] if enclosed else [function.__globals__, vars(builtins)]:
            if name in namespace:
                return namespace[name]
        raise NameError(f"name {name!r} is not defined here; a name made inside `if` or `for` ends with that block")
