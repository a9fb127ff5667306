"""Whether the source shows that what an expression hands over is not made from a stripped value.

Whatever it does not understand is doubtful.
"""

from __future__ import annotations

import ast
import builtins
import dataclasses
import enum
import inspect
import numbers
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from pullback import _core
from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._tracking import _bindings, _functions, _sites
from pullback.taichi._tracking._known import Known, identity_of, members_of
from pullback.taichi._tracking._sites import UNKNOWN, Site
from pullback.taichi._tracking._spread import Spread

# What one judgement may look at, with all its callers: expressions, and ten times as many objects.
_BUDGET = 10_000
_EXPRESSION_COST = 10
_MAX_CALLERS = 4
_MAX_DEPTH = 3
_MAX_COMPARED = 4096
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Starred)
_CONTAINERS = (ast.Tuple, ast.List, ast.Dict, ast.keyword, ast.BoolOp)
_ANSWER_FOR_THEMSELVES = ("pullback.taichi._fields", "pullback.taichi._tracking")
_WITHOUT_FLOATS = (int, np.integer, np.bool_, str, type, range, np.dtype, type(None))
_GIVING_NUMBERS = ("__array__", "__float__", "__iter__", "__getitem__")


class Origin(enum.IntEnum):
    PLAIN = 0
    # It may have a derivative, but then it says so itself.
    TRACKED = 1
    # An object that is no number, and whose parts may be anything.
    OPAQUE = 2
    DOUBTFUL = 3


PLAIN, TRACKED, OPAQUE, DOUBTFUL = Origin


def _worst(origins: Iterable[Origin]) -> Origin:
    worst = PLAIN
    for origin in origins:
        if origin is DOUBTFUL:
            return origin
        worst = origin if origin > worst else worst
    return worst


def _opened(origin: Origin) -> Origin:
    return DOUBTFUL if origin is OPAQUE else origin


def _stripped(origin: Origin) -> Origin:
    return PLAIN if origin is PLAIN else DOUBTFUL


def _later_stores(source: _sites.Source, attribute: str) -> list[ast.Attribute]:
    stores = _sites.stores_of(source.tree, attribute)
    return [each for each in stores if getattr(source.scope_of(each), "name", "") != "__init__"]


def _leaves_alone(kind: type, attribute: str) -> bool:
    """Whether the files of a class and of its bases can be read, and set the attribute only at first."""
    for base in kind.__mro__[:-1]:
        method = next(filter(inspect.isfunction, vars(base).values()), None)
        found = method and _sites.definition_of(inspect.unwrap(method).__code__)
        if not found or _later_stores(found[0], attribute) or _bindings.sets_by_name(found[0]):
            return False
    return kind is not object


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _is_data(value: object) -> bool:
    is_ours = type(value).__module__.startswith(("pullback.taichi._fields", "pullback.taichi._values"))
    return is_ours or isinstance(value, np.generic | list | dict) or _is_array(value)


@dataclasses.dataclass
class Evidence:
    """What has been gathered since the first stripping."""

    known: Known
    spread: Spread = dataclasses.field(default_factory=Spread)
    # By `identity_of`, the arrays and other objects in which stripped values have been stored.
    tainted: dict[int, Any] = dataclasses.field(default_factory=dict)
    # The expressions that have stripped one.
    strippings: set[ast.AST] = dataclasses.field(default_factory=set)
    # Those whose judgement has run out of its budget, and is not tried again.
    hopeless: set[ast.AST] = dataclasses.field(default_factory=set)
    # Whether each of PyTorch's operators is judged, so that a tensor with a history answers for itself.
    watches_torch: bool = False

    def is_tainted(self, value: object) -> bool:
        return bool(self.tainted) and identity_of(value) in self.tainted


class Origins:
    """Of the expressions around one site."""

    def __init__(self, site: Site, evidence: Evidence, callee: Origins | None = None) -> None:
        self._site, self._evidence, self._known = site, evidence, evidence.known
        self._first: Origins = self if callee is None else callee._first
        self._depth: int = 0 if callee is None else callee._depth + 1
        # For each name whose bindings are being followed, the best guess so far.
        self._open: dict[str, Origin] = {}
        self._budget = _BUDGET
        # Whether a doubtful value may have been stored into one of the arrays that were named.
        self.saw_doubtful_store = False

    def _spend(self, cost: int) -> bool:
        self._first._budget -= cost
        return self._first._budget >= 0

    def _handed(self) -> list[ast.AST]:
        """The expressions that the site's numbers come from."""
        node = self._site.node
        if isinstance(node, ast.Call):
            owner = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            return [*node.args, *node.keywords, *filter(self._may_be_data, owner)]
        if isinstance(node, ast.AugAssign):
            return [node.value, node.target]
        user = self._site.source.parents[node]
        while isinstance(user, ast.Tuple):
            user = self._site.source.parents[user]
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            return [node]
        return [user.value if isinstance(user, ast.Assign | ast.AugAssign) else user]

    def _may_be_data(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and self._site.resolve(node.func) is super:
            return False
        value = self._site.resolve(node)
        return value is UNKNOWN or (_is_data(value) and not type(value).__module__.startswith(_ANSWER_FOR_THEMSELVES))

    def is_accused(self) -> bool:
        """Whether the source shows a way from a stripping to here."""
        return any(self._evidence.spread.reaches(self._site.source, each) for each in self._handed())

    def is_cleared(self) -> bool:
        node = self._site.node
        if node in self._evidence.hopeless or (isinstance(node, ast.Call) and not self._adds_nothing(node.func)):
            return False
        is_cleared = all(map(self._is_harmless, self._handed()))
        if self._budget < 0:
            self._evidence.hopeless.add(node)
        return is_cleared

    def _adds_nothing(self, callee: ast.AST) -> bool:
        """Whether it hands over no numbers but its arguments, unlike a `functools.partial` or `map`."""
        if (function := self._site.resolve(callee)) is not UNKNOWN:
            return _functions.passes_on(function)
        if isinstance(callee, ast.Subscript):
            choices = members_of(self._site.resolve(callee.value))
            return choices is not None and all(map(_functions.passes_on, choices))
        return isinstance(callee, ast.Attribute) or (
            isinstance(callee, ast.Call) and self._site.resolve(callee.func) is getattr
        )

    def _is_harmless(self, node: ast.AST) -> bool:
        origin = self.of(node)
        if origin is not OPAQUE:
            return origin is not DOUBTFUL
        value = self._site.resolve(node.value if isinstance(node, ast.keyword) else node)
        return value is not UNKNOWN and not any(hasattr(type(value), name) for name in _GIVING_NUMBERS)

    def of(self, node: ast.AST) -> Origin:
        if type(node) is ast.Constant:
            return PLAIN
        if node in self._evidence.strippings or not self._spend(_EXPRESSION_COST):
            return DOUBTFUL
        if isinstance(node, ast.Name):
            return self._of_text(node, node.id)
        if isinstance(node, ast.BinOp):
            return _opened(max(self.of(node.left), self.of(node.right)))
        if isinstance(node, ast.Attribute):
            return self._of_attribute(node)
        if isinstance(node, ast.Subscript):
            return self._of_subscript(node)
        if isinstance(node, ast.Call):
            return self._of_call(node)
        if isinstance(node, _CONTAINERS + _ARITHMETIC):
            origin = _worst(self.of(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
            return _opened(origin) if isinstance(node, _ARITHMETIC) else origin
        if isinstance(node, ast.IfExp):
            return max(self.of(node.body), self.of(node.orelse))
        if isinstance(node, ast.ListComp | ast.GeneratorExp):
            return self.of(node.elt)
        return PLAIN if isinstance(node, ast.Compare | ast.JoinedStr) else DOUBTFUL

    def _of_subscript(self, node: ast.Subscript) -> Origin:
        # In the statement that is running, the part can be looked at without the rest.
        if not self._open and isinstance(node.ctx, ast.Load) and (part := self._site.resolve(node)) is not UNKNOWN:
            origin = self._of_object(part)
            if origin is not DOUBTFUL and not self._may_have_changed(node, part):
                return origin
            if type(part) is float and self._is_in_long_table(node):
                return PLAIN
        return _opened(self.of(node.value))

    def _is_in_long_table(self, node: ast.expr) -> bool:
        """As with a large array, too little is known of what it held, so only the source can speak against it."""
        while isinstance(node, ast.Subscript):
            node = node.value
        table = self._site.resolve(node)
        is_accused = self._evidence.is_tainted(table) or self._evidence.spread.reaches(self._site.source, node)
        return self._known.is_long_table(table) and not is_accused

    def _of_attribute(self, node: ast.Attribute) -> Origin:
        text, owner = _sites.spell(node), self._site.resolve(node.value)
        if node.attr in _functions.LAYOUT or (node.attr == "size" and _is_array(owner)):
            return PLAIN
        package = _sites.package_of(owner)
        if text is None or package.startswith("pullback.taichi._") or _is_array(owner):
            return _opened(self.of(node.value))
        if isinstance(owner, ModuleType) and package in ("math", "numpy", "pullback.taichi.math", "torch"):
            return PLAIN
        if isinstance(getter := self._site.resolve(node), property):
            return PLAIN if self._is_formula(getter.fget, owner) else DOUBTFUL
        return self._of_text(node, text)

    def _of_text(self, node: ast.AST, text: str) -> Origin:
        if text in self._open:
            return self._open[text]
        value = self._site.resolve(node)
        if not self._open and type(value) in (int, float) and self._of_object(value) is PLAIN:
            return PLAIN
        # A name may be made from itself.
        self._open[text] = PLAIN
        while (origin := self._of_name(node, text, value)) > self._open[text] and origin is not DOUBTFUL:
            self._open[text] = origin
        return max(origin, self._open.pop(text))

    def _of_call(self, call: ast.Call) -> Origin:
        function, name = self._site.resolve(call.func), getattr(call.func, "attr", "")
        if _functions.cuts(function):
            return PLAIN
        if isinstance(function, _core.Dispatcher):
            return TRACKED
        method = call.func if isinstance(call.func, ast.Attribute) else None
        owner = None if method is None else self._site.resolve(method.value)
        if name == "detach" and (owner is UNKNOWN or is_tensor(owner)):
            return PLAIN
        given = _worst(self.of(each) for each in (*call.args, *call.keywords))
        if method is not None and (function is UNKNOWN or _is_data(owner)):
            origin = max(given, self.of(method.value))
            keeps = (is_tensor(owner) or _functions.follows(function)) and name not in _functions.STRIPPING_METHODS
            return _opened(origin) if keeps else _stripped(origin)
        if _functions.follows(function):
            return _opened(given)
        if _functions.is_of_torch(function):
            return max(_opened(given), PLAIN if inspect.isroutine(function) else TRACKED)
        return _stripped(given) if _functions.is_pure(function) or self._is_formula(function, owner) else DOUBTFUL

    def _is_formula(self, function: Any, owner: object = None, depth: int = 0) -> bool:
        """Whether a function or a method of the user's names nothing but plain values and pure functions."""
        if not isinstance(function, FunctionType) or depth > _MAX_DEPTH or not self._spend(_EXPRESSION_COST):
            return False
        code = function.__code__
        if CodeType in map(type, code.co_consts) or not _functions.USING_FILES.isdisjoint(code.co_names):
            return False
        spaces = function.__globals__, vars(builtins)
        named = [next((space[name] for space in spaces if name in space), None) for name in code.co_names]
        if owner is not None:
            named += filter(
                lambda each: each is not UNKNOWN, (_sites.attribute_of(owner, name) for name in code.co_names)
            )
        named += [*_cells_of(function), *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if any(_is_array(each) or members_of(each) for each in named) and self._may_return_stripped(code):
            return False
        return all(
            self._of_object(each) is PLAIN
            or _functions.is_pure(each)
            or _functions.cuts(each)
            or self._is_formula(getattr(each, "fget", each), owner, depth + 1)
            for each in named
        )

    def _may_return_stripped(self, code: CodeType) -> bool:
        found = _sites.definition_of(code)
        return found is None or any(self._evidence.spread.reaches(found[0], each) for each in _sites.results_of(*found))

    def _of_object(self, value: Any, depth: int = 0) -> Origin:
        if type(value) is int:
            return PLAIN
        if not self._spend(1) or self._evidence.is_tainted(value):
            return TRACKED if is_tensor(value) and value.requires_grad and self._evidence.watches_torch else DOUBTFUL
        if isinstance(value, float):
            return PLAIN if self._known.existed(value) else DOUBTFUL
        if _is_array(value):
            return self._of_array(value)
        if isinstance(value, _WITHOUT_FLOATS):
            return PLAIN
        if (members := members_of(value)) is not None:
            return DOUBTFUL if depth > _MAX_DEPTH else _worst(self._of_object(each, depth + 1) for each in members)
        if type(value).__module__.startswith("pullback.taichi."):
            storage = getattr(value, "__dict__", {}).get("_storage")
            is_constant = storage is not None and not storage.needs_grad and not storage.context.runtime.has_cuts
            return PLAIN if is_constant else TRACKED
        if isinstance(value, numbers.Number):
            return PLAIN if self._known.existed(value) else DOUBTFUL
        if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
            return PLAIN
        return DOUBTFUL if value is UNKNOWN or (hasattr(type(value), "__get__") and not callable(value)) else OPAQUE

    def _of_array(self, array: Any) -> Origin:
        is_numpy = isinstance(array, np.ndarray)
        if array.dtype.kind in "biu" if is_numpy else not (array.is_floating_point() or array.is_complex()):
            return PLAIN
        has_history = not is_numpy and array.requires_grad
        if has_history and self._evidence.watches_torch:
            return TRACKED
        is_large = is_numpy and array.size > _MAX_COMPARED
        if not self._known.existed(array) or (not is_large and self._known.has_changed(array)):
            return DOUBTFUL
        return TRACKED if has_history else PLAIN

    def _may_have_changed(self, node: ast.AST, value: object) -> bool:
        """An array can be given the bits that it had, as when a program runs for the second time."""
        if not (_is_array(value) or members_of(value)) or not self._evidence.spread.may_have_changed(
            self._site.source, node
        ):
            return False
        self._first.saw_doubtful_store = True
        return True

    def _region(self) -> ast.AST:
        """What is outside the `with` block of a mode came before it, or will come after."""
        site = self._site
        for block in _bindings.blocks_around(site.place):
            lines = range(block.lineno, (block.end_lineno or 0) + 1)
            if any(map(self._opens_mode, block.items)) and any(
                code is site.frame.f_code and line in lines for code, line in self._known.lines
            ):
                return block
        return site.scope

    def _opens_mode(self, item: ast.withitem) -> bool:
        value = item.context_expr
        kind = self._site.resolve(value.func) if isinstance(value, ast.Call) else type(self._site.resolve(value))
        return _sites.package_of(kind) == "pullback.taichi.ad"

    def _of_name(self, node: ast.AST, text: str, value: Any) -> Origin:
        present, region = self._of_object(value), self._region()
        uses = _bindings.uses_of(region, text)
        # In a binding of another name, it may have stood for any of its values.
        earlier = _worst(map(self._of_binding, uses.bindings)) if len(self._open) > 1 else PLAIN
        is_opaque = present is OPAQUE and members_of(value) is None
        if is_opaque or type(value).__module__.startswith(_ANSWER_FOR_THEMSELVES) or self._evidence.is_tainted(value):
            return max(present, earlier)
        if self._may_have_changed(node, value):
            return DOUBTFUL
        is_number = isinstance(value, int | float | np.generic)
        stores = [each for mention in uses.mentions for each in self._stored_into(mention)]
        stored = _worst(map(self.of, stores))
        if isinstance(value, np.ndarray) or (is_tensor(value) and not self._evidence.watches_torch):
            stored = _stripped(stored)
        self._first.saw_doubtful_store |= stored is DOUBTFUL
        if present is not DOUBTFUL:
            return max(stored, earlier, present)
        if not is_number and not all(map(self._keeps_to_itself, uses.mentions)):
            return DOUBTFUL
        if stores and self._known.existed(value):
            return DOUBTFUL if self._is_used_by_others(text) else max(stored, earlier)
        if isinstance(node, ast.Attribute):
            return self._of_attribute_stores(node) if is_number else DOUBTFUL
        if self._site.is_of_outer_function(text):
            return DOUBTFUL
        origins = list(map(self._of_binding, uses.bindings))
        if text in (parameters := _sites.parameters_of(self._site.scope)):
            if region is self._site.scope:
                origins.append(self._of_caller() if isinstance(parameters[text], ast.Constant | None) else DOUBTFUL)
        elif self._is_used_by_others(text) and (_bindings.is_declared_global(self._site.source, text) or not is_number):
            return DOUBTFUL
        if self._site.is_global(text) and self._evidence.spread.reaches(self._site.source, node):
            return DOUBTFUL
        return max(stored, *origins) if origins else DOUBTFUL

    def _is_used_by_others(self, text: str) -> bool:
        """Whether another function names the same global or attribute, and so may change it."""
        source, scope = self._site.source, self._site.scope
        reach = source.tree if self._site.is_global(text) else scope
        return any(source.scope_of(each) not in (scope, source.tree) for each in _sites.mentions(reach, text))

    def _of_attribute_stores(self, node: ast.Attribute) -> Origin:
        """Of all that the source sets it to, on any object, but for first values."""
        source = self._site.source
        later = _later_stores(source, node.attr)
        # A literal would not explain a new value, and another file may have methods that set it.
        is_computed = any(not isinstance(_bindings.bound_to(source, each)[0], ast.Constant) for each in later)
        kind = type(self._site.resolve(node.value))
        is_from_here = _sites.package_of(kind) in (_sites.module_of(self._site.frame), "types", "argparse")
        if not is_computed or not (is_from_here or _leaves_alone(kind, node.attr)):
            return DOUBTFUL
        if _bindings.sets_by_name(source) or self._evidence.spread.reaches(source, node):
            return DOUBTFUL
        return _worst(self._of_binding(each) if self._means_the_same(each, node) else DOUBTFUL for each in later)

    def _means_the_same(self, store: ast.Attribute, node: ast.Attribute) -> bool:
        """Whether the value that is stored can be read as if it stood here: it names no locals but the same object."""
        source, scope = self._site.source, self._site.source.scope_of(store)
        value, _ = _bindings.bound_to(source, store)
        if scope is self._site.scope or value is None:
            return scope is self._site.scope
        names = {each.id for each in ast.walk(value) if isinstance(each, ast.Name)}
        if _sites.spell(store) == _sites.spell(node):
            names.discard(str(_sites.spell(node)).partition(".")[0])
        return all(
            self._site.is_global(name)
            and name not in _sites.parameters_of(scope)
            and not _bindings.uses_of(scope, name).bindings
            for name in names
        )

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
            # A kernel may write such a value into its argument.
            if user in self._evidence.strippings and isinstance(self._site.resolve(user.func), _core.Dispatcher):
                yield user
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
            tests = _functions.cuts, _functions.makes_text, _functions.shows, _functions.follows, _functions.is_pure
            is_known = any(test(function) for test in tests)
            return is_known or user.func is mention or isinstance(function, _core.Dispatcher)
        if isinstance(user, ast.Assign):
            return not any(isinstance(target, ast.Name | ast.Attribute) for target in user.targets)
        return isinstance(
            user,
            ast.BinOp
            | ast.UnaryOp
            | ast.Compare
            | ast.FormattedValue
            | ast.AugAssign
            | ast.For
            | ast.comprehension
            | ast.Return,
        )

    def _of_binding(self, target: ast.AST) -> Origin:
        value, is_part = _bindings.bound_to(self._site.source, target)
        if value is None:
            return DOUBTFUL
        return _opened(self.of(value)) if is_part else self.of(value)

    def _of_caller(self) -> Origin:
        site = self._site.caller() if self._depth < _MAX_CALLERS else None
        if site is None or not isinstance(call := site.node, ast.Call):
            return DOUBTFUL
        function = site.resolve(call.func)
        is_named = function is UNKNOWN and getattr(call.func, "attr", None) == getattr(self._site.scope, "name", "")
        if not is_named and not self._site.is_called_by(function):
            return DOUBTFUL
        origin = _worst(map(Origins(site, self._evidence, self).of, (*call.args, *call.keywords)))
        return TRACKED if origin is OPAQUE else origin


def _cells_of(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield UNKNOWN
