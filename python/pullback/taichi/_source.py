"""A function's syntax tree, and positions in it."""

from __future__ import annotations

import ast
import functools
import inspect
import types
import unicodedata
from typing import Any

from pullback.taichi._errors import TaichiCompilationError


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """By name and first line. The whole file is parsed, so that indentation and columns need no correction."""
    return {
        (node.name, min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])): node
        for node in ast.walk(ast.parse(text))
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

    def lookup(self, name: str) -> Any:
        """A name from outside the function, as it is now."""
        function = self.function
        if name in function.__code__.co_freevars:
            assert function.__closure__ is not None
            return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
        for namespace in (function.__globals__, function.__builtins__):
            if name in namespace:
                return namespace[name]
        raise NameError(f"name {name!r} is not defined here; a name made inside `if` or `for` ends with that block")
