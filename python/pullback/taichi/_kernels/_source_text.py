"""Finds the text that a function was compiled from.

Python keeps it for files and notebook cells. For `python -c`, the REPL, standard input and `exec` it does not, but the
text is usually still somewhere. Such a find counts only if it compiles to the function's own bytecode.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import inspect
import io
import linecache
import os
import re
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

# The most lines that a function's decorators may take, in text that Python did not keep.
_DECORATOR_LINES = 16


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        # Python gave its warnings about this text when it compiled it.
        warnings.simplefilter("ignore")
        yield


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """By name and first line. The whole text is parsed, so that indentation and columns need no correction."""
    try:
        with _quietly():
            pending: list[ast.AST] = [ast.parse(text)]
    except (SyntaxError, ValueError):
        return {}
    found = {}
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            found[node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])] = node
        for block in ("body", "orelse", "finalbody", "handlers", "cases"):
            pending += getattr(node, block, ())
    return found


def _fingerprint(constant: Any) -> object:
    if not isinstance(constant, types.CodeType):
        return repr(constant)
    names = constant.co_names, constant.co_varnames, constant.co_freevars
    return constant.co_name, constant.co_firstlineno, constant.co_code, names, [*map(_fingerprint, constant.co_consts)]


def _compiles_to(text: str, code: types.CodeType) -> bool:
    try:
        with _quietly():
            pending = [compile(text, code.co_filename, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return False
    while pending:
        candidate = pending.pop()
        if candidate.co_name == code.co_name and _fingerprint(candidate) == _fingerprint(code):
            return True
        pending += [constant for constant in candidate.co_consts if isinstance(constant, types.CodeType)]
    return False


def _texts_at_hand() -> Iterator[str]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        # Whoever called `exec` or runs a console is likely to have the text in a variable or a literal.
        values = *frame.f_locals.values(), *frame.f_code.co_consts
        yield from (value for value in values if isinstance(value, str))
    yield from sys.orig_argv
    if readline := sys.modules.get("readline"):
        count = readline.get_current_history_length()
        yield "\n".join(readline.get_history_item(number) or "" for number in range(1, count + 1))
    # Only a file can be read again, not a pipe or a terminal.
    with contextlib.suppress(OSError, SyntaxError, UnicodeError):
        yield importlib.util.decode_source(os.pread(0, os.fstat(0).st_size, 0))


def _pieces(text: str, code: types.CodeType) -> Iterator[list[str]]:
    """The whole of `text`, and then, latest first, the statements that a console would have compiled one by one."""
    lines = io.StringIO(text, newline=None).readlines()
    header = re.compile(rf"\s*def\s+{re.escape(code.co_name)}\b")
    headers = [number for number, line in enumerate(lines) if header.match(line)]
    if headers:
        yield lines
    for number in reversed(headers):
        end = next((k for k in range(number + 1, len(lines)) if re.match(r"[^\s#)\]]", lines[k])), len(lines))
        latest = number + 1 - code.co_firstlineno
        for start in range(latest, max(latest - _DECORATOR_LINES, -1), -1):
            yield lines[start:end]


def find(function: types.FunctionType) -> tuple[list[str], ast.FunctionDef] | None:
    """The lines of the text, and the function's node in it."""
    code = function.__code__
    key = code.co_name, code.co_firstlineno
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if not lines:
        # This is slower, but knows the REPL of Python 3.13.
        with contextlib.suppress(OSError):
            lines = inspect.findsource(code)[0]
    if tree := _definitions("".join(lines)).get(key):
        return lines, tree
    for text in _texts_at_hand():
        for lines in _pieces(text, code):
            if _compiles_to("".join(lines), code) and (tree := _definitions("".join(lines)).get(key)):
                return lines, tree
    return None
