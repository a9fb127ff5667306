"""Whether the source shows that what an expression hands over is not made from a stripped value."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import enum
import inspect
import itertools
import numbers
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np

from pullback import _core
from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._tracking import _functions, _sites
from pullback.taichi._tracking._known import Known, members_of, root_of
from pullback.taichi._tracking._sites import UNKNOWN, Site

_MAX_CALLERS = 4
_MAX_MEMBERS = 1000
_MAX_DEPTH = 3
_MAX_STEPS = 2000
_MAX_COMPARED = 4096
_CONTAINERS = (ast.Tuple, ast.List, ast.Dict, ast.Starred, ast.keyword, ast.BinOp, ast.UnaryOp, ast.BoolOp)
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp)
_ANSWER_FOR_THEMSELVES = ("pullback.taichi._fields", "pullback.taichi._tracking")
_LAYOUT = ("shape", "size", "ndim", "dtype", "device")


class Origin(enum.IntEnum):
    PLAIN = 0
    # It may have a derivative, but then it says so itself.
    TRACKED = 1
    # An object that is no number, and whose parts may be anything.
    OPAQUE = 2
    DOUBTFUL = 3


def _worst(origins: Iterable[Origin]) -> Origin:
    return max(origins, default=Origin.PLAIN)


def _opened(origin: Origin) -> Origin:
    return Origin.DOUBTFUL if origin is Origin.OPAQUE else origin


def _stripped(origin: Origin) -> Origin:
    return Origin.PLAIN if origin is Origin.PLAIN else Origin.DOUBTFUL


@dataclasses.dataclass
class Evidence:
    """What has been gathered since the first stripping."""

    known: Known
    # By id, the arrays and lists in which stripped values have been stored.
    tainted: dict[int, Any] = dataclasses.field(default_factory=dict)
    # The expressions that have stripped one.
    strippings: set[ast.AST] = dataclasses.field(default_factory=set)
    # Whether each of PyTorch's operators is judged, so that a tensor with a history answers for itself.
    watches_torch: bool = False


class Origins:
    """Of the expressions around one site."""

    def __init__(self, site: Site, evidence: Evidence, depth: int = 0) -> None:
        self._site, self._evidence, self._depth = site, evidence, depth
        self._known, self._tainted = evidence.known, evidence.tainted
        # For each name whose bindings are being followed, the best guess so far.
        self._open: dict[str, Origin] = {}
        self._steps = 0
        # What is outside the `with` block came before its mode, or will come after.
        blocks = [each for each in site.source.ancestors(site.node) if isinstance(each, ast.With)]
        blocks = [each for each in blocks if site.source.scope_of(each) is site.scope]
        self._region = blocks[-1] if blocks else site.scope
        # Whether a doubtful value may have been stored into one of the arrays that were named.
        self.saw_doubtful_store = False

    def of_handover(self) -> Origin:
        node = self._site.node
        user = self._site.source.parents[node]
        if isinstance(node, ast.Call):
            return _worst(self.of(each) for each in (*node.args, *node.keywords))
        if isinstance(node, ast.AugAssign):
            return self.of(node.value)
        while isinstance(user, ast.Tuple):
            user = self._site.source.parents[user]
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return self.of(user.value) if isinstance(user, ast.Assign | ast.AugAssign) else Origin.DOUBTFUL
        return self.of(node)

    def of(self, node: ast.AST) -> Origin:
        self._steps += 1
        if node in self._evidence.strippings or self._steps > _MAX_STEPS:
            return Origin.DOUBTFUL
        if isinstance(node, ast.Constant | ast.Compare | ast.JoinedStr):
            return Origin.PLAIN
        if isinstance(node, _CONTAINERS):
            origin = _worst(self.of(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
            return _opened(origin) if isinstance(node, ast.BinOp | ast.UnaryOp) else origin
        if isinstance(node, ast.IfExp):
            return max(self.of(node.body), self.of(node.orelse))
        if isinstance(node, _COMPREHENSIONS):
            return self.of(node.elt)
        if isinstance(node, ast.Subscript):
            return _opened(self.of(node.value))
        if isinstance(node, ast.Call):
            return self._of_call(node)
        if not isinstance(node, ast.Name | ast.Attribute):
            return Origin.DOUBTFUL
        if isinstance(node, ast.Attribute) and node.attr in _LAYOUT:
            return Origin.PLAIN
        text = _sites.spell(node)
        if isinstance(node, ast.Attribute):
            owner = self._site.resolve(node.value)
            if text is None or _sites.package_of(owner).startswith("pullback.taichi._"):
                return _opened(self.of(node.value))
            if _sites.package_of(owner) in ("math", "numpy", "pullback.taichi.math") and not isinstance(
                owner, np.ndarray
            ):
                return Origin.PLAIN
            if isinstance(getter := self._site.resolve(node), property):
                return Origin.PLAIN if self._is_formula(getter.fget, owner) else Origin.DOUBTFUL
        assert text is not None
        if text in self._open:
            return self._open[text]
        # A name may be made from itself.
        self._open[text] = Origin.PLAIN
        while (origin := self._of_name(node, text)) > self._open[text] and origin is not Origin.DOUBTFUL:
            self._open[text] = origin
        return max(origin, self._open.pop(text))

    def _of_call(self, call: ast.Call) -> Origin:
        function, method = self._site.resolve(call.func), call.func
        if _functions.cuts(function):
            return Origin.PLAIN
        if isinstance(function, _core.Dispatcher):
            return Origin.TRACKED
        given = _worst(self.of(each) for each in (*call.args, *call.keywords))
        owner = self._site.resolve(method.value) if isinstance(method, ast.Attribute) else None
        if isinstance(method, ast.Attribute) and (function is UNKNOWN or self._is_data(owner)):
            origin = max(given, self.of(method.value))
            keeps = is_tensor(owner) or (_functions.follows(function) and not method.attr.startswith("to_"))
            return _opened(origin) if keeps else _stripped(origin)
        if _functions.follows(function):
            return _opened(given)
        return (
            _stripped(given) if _functions.is_pure(function) or self._is_formula(function, owner) else Origin.DOUBTFUL
        )

    def _is_formula(self, function: Any, owner: object = None, depth: int = 0) -> bool:
        """Whether a function or a method of the user's names nothing but plain values and pure functions."""
        if not isinstance(function, FunctionType) or depth > _MAX_DEPTH:
            return False
        code = function.__code__
        if any(isinstance(each, CodeType) for each in code.co_consts) or not _functions.USING_FILES.isdisjoint(
            code.co_names
        ):
            return False
        spaces = function.__globals__, vars(builtins)
        named = [next((space[name] for space in spaces if name in space), None) for name in code.co_names]
        named += [inspect.getattr_static(owner, name, None) for name in code.co_names if owner is not None]
        named += [*inspect.getclosurevars(function).nonlocals.values(), *(function.__defaults__ or ())]
        return all(
            _functions.is_pure(each)
            or _functions.cuts(each)
            or self._of_object(each) is Origin.PLAIN
            or self._is_formula(getattr(each, "fget", each), owner, depth + 1)
            for each in named
        )

    @staticmethod
    def _is_data(value: object) -> bool:
        is_ours = type(value).__module__.startswith(("pullback.taichi._fields", "pullback.taichi._values"))
        return is_ours or isinstance(value, np.ndarray | np.generic | list | dict) or is_tensor(value)

    def _of_object(self, value: Any, depth: int = 0) -> Origin:
        if isinstance(value, numbers.Integral | str | type | None):
            return Origin.PLAIN
        if id(root_of(value) if isinstance(value, np.ndarray) else value) in self._tainted:
            return Origin.DOUBTFUL
        if (members := members_of(value)) is not None:
            members = list(itertools.islice(members, _MAX_MEMBERS + 1))
            if len(members) > _MAX_MEMBERS or depth > _MAX_DEPTH:
                return Origin.DOUBTFUL
            return _worst(self._of_object(each, depth + 1) for each in members)
        if type(value).__module__.startswith("pullback.taichi."):
            storage = getattr(value, "__dict__", {}).get("_storage")
            is_constant = storage is not None and not storage.needs_grad and not storage.context.runtime.has_cuts
            return Origin.PLAIN if is_constant else Origin.TRACKED
        if isinstance(value, np.ndarray) and value.dtype.kind in "biu":
            return Origin.PLAIN
        if is_tensor(value) and value.requires_grad and self._evidence.watches_torch:
            return Origin.TRACKED
        if value is UNKNOWN or (hasattr(type(value), "__get__") and not callable(value)):
            return Origin.DOUBTFUL
        if not (isinstance(value, numbers.Number | np.ndarray) or is_tensor(value)):
            return Origin.OPAQUE
        if not self._known.existed(value):
            return Origin.DOUBTFUL
        is_large = isinstance(value, np.ndarray) and value.size > _MAX_COMPARED
        return Origin.DOUBTFUL if not is_large and self._known.has_changed(value) else Origin.PLAIN

    def _of_name(self, node: ast.AST, text: str) -> Origin:
        value = self._site.resolve(node)
        present = self._of_object(value)
        mentions = _sites.mentions(self._region, text)
        bindings = [each for each in mentions if isinstance(getattr(each, "ctx", None), ast.Store)]
        # In a binding of another name, it may have stood for any of its values.
        earlier = _worst(map(self._of_binding, bindings)) if len(self._open) > 1 else Origin.PLAIN
        is_opaque = present is Origin.OPAQUE and members_of(value) is None
        if is_opaque or id(value) in self._tainted or type(value).__module__.startswith(_ANSWER_FOR_THEMSELVES):
            return max(present, earlier)
        stores = [each for mention in mentions for each in self._stored_into(mention)]
        stored = _worst(map(self.of, stores))
        if isinstance(value, np.ndarray) or (is_tensor(value) and not self._evidence.watches_torch):
            stored = _stripped(stored)
        self.saw_doubtful_store |= stored is Origin.DOUBTFUL
        if present is not Origin.DOUBTFUL:
            return max(stored, earlier, present)
        if not isinstance(value, numbers.Number) and not all(map(self._keeps_to_itself, mentions)):
            return Origin.DOUBTFUL
        if stores and self._known.existed(value):
            return Origin.DOUBTFUL if self._is_used_by_others(text) else max(stored, earlier)
        if isinstance(node, ast.Attribute):
            is_followed = (
                bindings and isinstance(value, numbers.Number) and not self._is_set_elsewhere(node.attr, bindings)
            )
            return _worst(map(self._of_binding, bindings)) if is_followed else Origin.DOUBTFUL
        if self._site.is_of_outer_function(text):
            return Origin.DOUBTFUL
        origins = list(map(self._of_binding, bindings))
        if text in _sites.parameters_of(self._site.scope):
            origins.append(self._of_caller(self._site.frame))
        elif self._is_used_by_others(text) and (
            self._is_declared_global(text) or not isinstance(value, numbers.Number)
        ):
            return Origin.DOUBTFUL
        return max(stored, *origins) if origins else Origin.DOUBTFUL

    def _is_used_by_others(self, text: str) -> bool:
        """Whether another function names the same global or attribute, and so may change it."""
        source, scope = self._site.source, self._site.scope
        reach = source.tree if self._site.is_global(text) else scope
        return any(source.scope_of(each) not in (scope, source.tree) for each in _sites.mentions(reach, text))

    def _is_set_elsewhere(self, attribute: str, bindings: list[ast.expr]) -> bool:
        """On any object, and to anything but a literal or a first value."""
        source = self._site.source
        return any(
            each not in bindings
            and getattr(source.scope_of(each), "name", "") != "__init__"
            and not isinstance(getattr(source.parents[each], "value", None), ast.Constant)
            for each in _sites.stores_of(source.tree, attribute)
        )

    def _is_declared_global(self, name: str) -> bool:
        """Then any function may have set it."""
        return any(isinstance(each, ast.Global) and name in each.names for each in self._site.source.parents)

    def _stored_into(self, mention: ast.AST) -> Iterator[ast.AST]:
        """The expressions whose values go into the array or list that is mentioned there."""
        parents = self._site.source.parents
        part, user = mention, parents[mention]
        while isinstance(user, ast.Subscript | ast.Attribute | ast.keyword) and user.value is part:
            part, user = user, parents[user]
        if isinstance(user, ast.AugAssign) and user.target is part:
            yield user.value
        elif isinstance(user, ast.Assign) and part in user.targets and part is not mention:
            yield user.value
        elif isinstance(user, ast.Call):
            written = _functions.written_arguments(self._site.resolve(user.func), user)
            # Any method of its own may keep its arguments.
            if user.func is part or any(mention in ast.walk(each) for each in written):
                yield from (each for each in (*user.args, *user.keywords) if each not in written and each is not part)

    def _keeps_to_itself(self, mention: ast.AST) -> bool:
        """Whether nothing can change the array or list through this mention, but for what `_stored_into` sees."""
        user = self._site.source.parents[mention]
        if not isinstance(getattr(mention, "ctx", ast.Load()), ast.Load) or user is self._site.node:
            return True
        if isinstance(user, ast.Subscript | ast.Attribute | ast.keyword | ast.Tuple | ast.List):
            return self._keeps_to_itself(user)
        if isinstance(user, ast.Call):
            function = self._site.resolve(user.func)
            is_known = any(
                test(function) for test in (_functions.cuts, _functions.shows, _functions.follows, _functions.is_pure)
            )
            return is_known or user.func is mention or isinstance(function, _core.Dispatcher)
        if isinstance(user, ast.Assign):
            return not any(isinstance(target, ast.Name | ast.Attribute) for target in user.targets)
        return isinstance(
            user,
            ast.BinOp | ast.UnaryOp | ast.Compare | ast.FormattedValue | ast.AugAssign | ast.For | ast.comprehension,
        )

    def _of_binding(self, target: ast.AST) -> Origin:
        user = self._site.source.parents[target]
        while isinstance(user, ast.Tuple):
            user = self._site.source.parents[user]
        if isinstance(user, ast.For | ast.comprehension):
            return _opened(self.of(user.iter))
        value = getattr(user, "value", None)
        return Origin.DOUBTFUL if value is None else self.of(value)

    def _of_caller(self, frame: FrameType) -> Origin:
        outer = next(_sites.user_frames(frame.f_back), None)
        site = Site.of(outer) if outer is not None and self._depth < _MAX_CALLERS else None
        if site is None or not isinstance(site.node, ast.Call):
            return Origin.DOUBTFUL
        origin = Origins(site, self._evidence, self._depth + 1).of_handover()
        return Origin.TRACKED if origin is Origin.OPAQUE else origin
