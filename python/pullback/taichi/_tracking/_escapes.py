"""Whether the source shows that a stripped value is only printed, compared or drawn."""

from __future__ import annotations

import ast
import dis
import functools
import sys
from collections.abc import Iterable
from types import CodeType

from pullback.taichi._tracking import _functions, _sites
from pullback.taichi._tracking._sites import Site

_TESTS = (ast.If, ast.While, ast.Assert, ast.IfExp)
_TRANSPARENT = (
    ast.BinOp,
    ast.UnaryOp,
    ast.BoolOp,
    ast.IfExp,
    ast.Tuple,
    ast.Dict,
    ast.List,
    ast.Starred,
    ast.keyword,
    ast.ListComp,
    ast.GeneratorExp,
)
_MAKING_TEXT = ("__repr__", "__str__", "__format__")


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _every(answers: Iterable[bool]) -> bool:
    """Goes on after the first no, so that all holders are found."""
    return False not in list(answers)


class _Uses:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._visited: set[str] = set()
        # The arrays and other objects that the value is seen to be stored into.
        self.holders: list[object] = []

    def are_harmless(self, node: ast.AST) -> bool:
        """Of the value of `node`."""
        user = self._site.source.parents[node]
        if isinstance(user, ast.Expr | ast.Compare | ast.FormattedValue) or (
            isinstance(user, _TESTS) and user.test is node
        ):
            return True
        if isinstance(user, ast.BinOp) and _is_text(user.left):
            return True
        if isinstance(user, ast.Subscript | ast.Attribute):
            return not isinstance(user.ctx, ast.Load) or self.are_harmless(user)
        if isinstance(user, _TRANSPARENT):
            return self.are_harmless(user)
        if isinstance(user, ast.Call):
            # A method of the value itself, or else a function that is given it.
            if user.func is not node:
                return self.is_harmless_call(user)
            return getattr(node, "attr", "") not in _functions.USING_FILES and self.are_harmless(user)
        if isinstance(user, ast.Assign):
            return _every(map(self._stays_harmless, user.targets))
        if isinstance(user, ast.AugAssign):
            self.holders.append(self._site.resolve(user.target))
        if isinstance(user, ast.For | ast.AugAssign | ast.comprehension):
            return self._stays_harmless(user.target)
        return False

    def is_harmless_call(self, call: ast.Call) -> bool:
        """For its arguments."""
        function, method = self._site.resolve(call.func), call.func
        if _functions.cuts(function) or _functions.shows(function):
            return True
        if isinstance(method, ast.Attribute):
            if _is_text(method.value):
                return True
            if method.attr == "append" and function is list.append:
                return self._is_own_list(method.value) and self._stays_harmless(method.value)
        written = _functions.written_arguments(function, call)
        self.holders += map(self._site.resolve, written)
        return _functions.is_pure(function) and not written and self.are_harmless(call)

    def _mentions(self, name: str) -> list[ast.expr]:
        site = self._site
        return _sites.mentions(site.source.tree if site.is_global(name) else site.scope, name)

    def _is_own_list(self, node: ast.AST) -> bool:
        """Whether no other name can stand for it."""
        if not isinstance(node, ast.Name):
            return False
        parents = self._site.source.parents
        bindings = [
            parents[each] for each in self._mentions(node.id) if isinstance(getattr(each, "ctx", None), ast.Store)
        ]
        return bool(bindings) and all(
            isinstance(each, ast.Assign) and len(each.targets) == 1 and isinstance(each.value, ast.List)
            for each in bindings
        )

    def note_store(self, target: ast.AST) -> None:
        while isinstance(target, ast.Subscript):
            target = target.value
        self.holders.append(self._site.resolve(target))

    def _stays_harmless(self, target: ast.AST) -> bool:
        if isinstance(target, ast.Tuple):
            return _every(map(self._stays_harmless, target.elts))
        if isinstance(target, ast.Subscript):
            self.note_store(target)
        if not isinstance(target, ast.Name) or self._site.is_of_outer_function(target.id):
            return False
        if self._site.is_global(target.id) and not self._site.is_in_script:
            return False
        if target.id in self._visited:
            return True
        self._visited.add(target.id)
        loads = [each for each in self._mentions(target.id) if isinstance(getattr(each, "ctx", None), ast.Load)]
        return _every(map(self.are_harmless, loads))


@functools.lru_cache(maxsize=4096)
def _is_percent(code: CodeType, instruction: int) -> bool:
    """A tracked number has its own `%`, so one that this strips is being formatted."""
    return any(each.offset == instruction and each.argrepr == "%" for each in dis.get_instructions(code))


def find_holders() -> list[object] | None:
    """None if the value that is being stripped now is harmless, and otherwise what it is seen to be stored into."""
    frame = _sites.caller()
    for inner in _sites.frames(sys._getframe()):
        if _sites.module_of(inner).startswith(_functions.DISPLAY_PACKAGES) or inner.f_code.co_name in _MAKING_TEXT:
            return None
        if inner is frame:
            break
    if frame is None or _is_percent(frame.f_code, frame.f_lasti):
        return None
    if (site := Site.of(frame)) is None:
        return []
    uses, node = _Uses(site), site.node
    if not isinstance(node, ast.Call):
        uses.note_store(node.target if isinstance(node, ast.AugAssign) else node)
        return uses.holders
    is_copy = isinstance(node.func, ast.Attribute) and node.func.attr in ("to_numpy", "to_torch")
    return None if (uses.are_harmless if is_copy else uses.is_harmless_call)(node) else uses.holders
