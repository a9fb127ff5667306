"""Whether the source shows that a stripped value is only printed, compared or drawn."""

from __future__ import annotations

import ast
import dis
import functools
import sys
from types import CodeType

from pullback.taichi._tracking import _functions, _sites
from pullback.taichi._tracking._sites import Site

_TESTS = (ast.If, ast.While, ast.Assert, ast.IfExp)
_TRANSPARENT = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.IfExp, ast.Tuple, ast.List, ast.Starred, ast.keyword)
_MAKING_TEXT = ("__repr__", "__str__", "__format__")


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


class _Uses:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._visited: set[str] = set()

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
            return self.are_harmless(user) if user.func is node else self.is_harmless_call(user)
        if isinstance(user, ast.Assign):
            return all(map(self._stays_harmless, user.targets))
        if isinstance(user, ast.For | ast.AugAssign):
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
        writes = any(keyword.arg == "out" for keyword in call.keywords)
        return _functions.is_pure(function) and not writes and self.are_harmless(call)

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

    def _stays_harmless(self, target: ast.AST) -> bool:
        if isinstance(target, ast.Tuple):
            return all(map(self._stays_harmless, target.elts))
        if not isinstance(target, ast.Name) or target.id in self._site.frame.f_code.co_freevars:
            return False
        if target.id in self._visited:
            return True
        self._visited.add(target.id)
        loads = [each for each in self._mentions(target.id) if isinstance(getattr(each, "ctx", None), ast.Load)]
        return all(map(self.are_harmless, loads))


@functools.lru_cache(maxsize=4096)
def _is_percent(code: CodeType, instruction: int) -> bool:
    """A tracked number has its own `%`, so one that this strips is being formatted."""
    return any(each.offset == instruction and each.argrepr == "%" for each in dis.get_instructions(code))


def is_harmless() -> bool:
    """Of the value that is being stripped now."""
    frame = _sites.caller()
    for inner in _sites.frames(sys._getframe()):
        if _sites.module_of(inner).startswith(_functions.DISPLAY_PACKAGES) or inner.f_code.co_name in _MAKING_TEXT:
            return True
        if inner is frame:
            break
    if frame is None or _is_percent(frame.f_code, frame.f_lasti):
        return True
    site = Site.of(frame)
    if site is None or not isinstance(site.node, ast.Call):
        return False
    method = site.node.func
    if isinstance(method, ast.Attribute) and method.attr in ("to_numpy", "to_torch"):
        return _Uses(site).are_harmless(site.node)
    return _Uses(site).is_harmless_call(site.node)
