"""Whether the source shows that a stripped value is only printed, compared or drawn."""

from __future__ import annotations

import ast
import dataclasses
import dis
import functools
import sys
import types
import weakref
from collections.abc import Iterable
from types import FrameType

import numpy as np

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
_LASTING = (type, types.BuiltinFunctionType, types.MethodDescriptorType, types.FunctionType, np.ufunc, type(np.sum))
_MAKING_TEXT = ("__repr__", "__str__", "__format__")


def _is_text(node: ast.AST) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _every(answers: Iterable[bool]) -> bool:
    """Goes on after the first no, so that all holders are found."""
    return False not in list(answers)


@dataclasses.dataclass
class _Fate:
    """Of the values that are stripped at one place."""

    is_harmless: bool = False
    # The expressions for the arrays and other objects that they are seen to be stored into.
    holders: list[ast.AST] = dataclasses.field(default_factory=list)
    # It holds for as long as these expressions stand for these functions.
    callees: list[tuple[ast.AST, object]] = dataclasses.field(default_factory=list)


class _Uses:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._visited: set[str] = set()
        self._fate = _Fate()

    def follow(self, is_shown: bool) -> _Fate:
        node = self._site.node
        if isinstance(node, ast.Call):
            is_given = is_shown or getattr(node.func, "attr", "") in _functions.STRIPPING_METHODS
            self._fate.is_harmless = self.are_harmless(node) if is_given else self.is_harmless_call(node)
        elif isinstance(node, ast.BinOp | ast.UnaryOp):
            self._fate.is_harmless = self.are_harmless(node)
        else:
            self.note_store(node.target if isinstance(node, ast.AugAssign) else node)
        return self._fate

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
            method = getattr(node, "attr", "")
            is_lost = method in _functions.USING_FILES or any(keyword.arg == "out" for keyword in user.keywords)
            return method == "detach" or (not is_lost and self.are_harmless(user))
        if isinstance(user, ast.Assign):
            return _every(map(self._stays_harmless, user.targets))
        if isinstance(user, ast.AugAssign):
            self.note_store(user.target)
            return self._is_own(user.target, ast.Constant, ast.List) and self._stays_harmless(user.target)
        return isinstance(user, ast.For | ast.comprehension) and self._stays_harmless(user.target)

    def is_harmless_call(self, call: ast.Call) -> bool:
        """For its arguments."""
        function, method = self._site.resolve(call.func), call.func
        self._fate.callees.append((method, function))
        if _functions.cuts(function) or _functions.makes_text(function):
            return True
        if isinstance(method, ast.Attribute):
            if _is_text(method.value):
                return True
            if method.attr == "append" and function is list.append:
                return self._is_own(method.value, ast.List) and self._stays_harmless(method.value)
        written = _functions.written_arguments(function, call)
        self._fate.holders += written
        return (_functions.is_pure(function) or _functions.shows(function)) and not written and self.are_harmless(call)

    def _mentions(self, name: str) -> list[ast.expr]:
        site = self._site
        return _sites.mentions(site.source.tree if site.is_global(name) else site.scope, name)

    def _is_own(self, node: ast.AST, *kinds: type) -> bool:
        """Whether it is a name that starts as a literal of these kinds, so that no other can stand for its object."""
        if not isinstance(node, ast.Name) or node.id in _sites.parameters_of(self._site.scope):
            return False
        stores = (each for each in self._mentions(node.id) if isinstance(getattr(each, "ctx", None), ast.Store))
        bindings = [each for each in map(self._site.source.parents.get, stores) if not isinstance(each, ast.AugAssign)]
        return bool(bindings) and all(
            isinstance(each, ast.Assign) and len(each.targets) == 1 and isinstance(each.value, kinds)
            for each in bindings
        )

    def note_store(self, target: ast.AST) -> None:
        while isinstance(target, ast.Subscript):
            target = target.value
        self._fate.holders.append(target)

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


_fates: weakref.WeakKeyDictionary[_sites.Place, _Fate] = weakref.WeakKeyDictionary()


def _fate_of(site: Site, is_shown: bool) -> _Fate:
    if (fate := _fates.get(site.place)) is not None:
        for node, function in fate.callees:
            if site.resolve(node) is not function:
                break
        else:
            return fate
    fate = _Uses(site).follow(is_shown)
    # An object of the user's must not be kept alive.
    if all(isinstance(function, _LASTING) or function is _sites.UNKNOWN for _, function in fate.callees):
        _fates[site.place] = fate
    return fate


@functools.lru_cache(maxsize=4096)
def _is_percent(code: types.CodeType, instruction: int) -> bool:
    """A tracked number has its own `%`, so one that this strips is being formatted."""
    return any(each.offset == instruction and each.argrepr == "%" for each in dis.get_instructions(code))


def find_holders() -> tuple[FrameType | None, list[object]] | None:
    """None if the value that is being stripped now is harmless.

    Otherwise the frame of the user's that strips it, and what it is seen to be stored into.
    """
    frame: FrameType | None = sys._getframe(1)
    is_shown = False
    while frame is not None:
        module = _sites.module_of(frame)
        if module.startswith(_functions.TEXT_PACKAGES) or frame.f_code.co_name in _MAKING_TEXT:
            return None
        if module.startswith(_functions.DISPLAY_PACKAGES):
            is_shown = True
        elif not module.startswith(_sites.PASSING_ON):
            break
        frame = frame.f_back
    if (site := Site.of(frame)) is None:
        return None if frame is None or is_shown or _is_percent(frame.f_code, frame.f_lasti) else (frame, [])
    if isinstance(node := site.node, ast.BinOp) and (_is_text(node.left) or isinstance(site.resolve(node.left), str)):
        return None
    fate = _fate_of(site, is_shown)
    return None if fate.is_harmless else (frame, [site.resolve(each) for each in fate.holders])


def is_only_shown() -> bool:
    """Whether the source shows that of the result of the arithmetic that is being done now."""
    site = Site.of(_sites.caller())
    return site is not None and isinstance(site.node, ast.BinOp) and _fate_of(site, is_shown=False).is_harmless
