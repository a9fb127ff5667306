"""How far stripped values spread through a program's names, by its text alone.

It ignores the order of statements, and tells attributes and functions apart only by their names. It misses what the
text does not show, so it serves to accuse a value and never to clear one.
"""

from __future__ import annotations

import ast
import collections
import enum
import functools
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from pullback.taichi._tracking import _functions, _sites
from pullback.taichi._tracking._sites import Source

_VIEWING_ATTRIBUTES = ("T", "mT", "flat", "real", "data")
_VIEWING_CALLS = frozenset(
    """asarray asanyarray ascontiguousarray as_tensor atleast_1d atleast_2d detach diagonal enumerate flatten flip
    from_numpy get items iter list moveaxis narrow next numpy permute pop ravel reshape reversed setdefault sorted split
    squeeze swapaxes transpose tuple unsqueeze values view zip""".split()
)
ADDING_METHODS = ("append", "appendleft", "extend", "insert", "update", "add", "put", "setdefault")


class Fact(enum.IntEnum):
    """Of a variable."""

    # It may hold a stripped value, or something made from one.
    HOLDS = enum.auto()
    # One may be stored through it, into whatever it was bound to.
    STORED = enum.auto()
    # It may stand for an array that one is stored into, through any name.
    CHANGED = enum.auto()


def _name_of(callee: ast.AST) -> str:
    return str(getattr(callee, "attr", None) or getattr(callee, "id", ""))


class _Rules:
    """What follows from what in one source. An expression as a premise means that it strips a value."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.consequences: dict[Hashable, list[Hashable]] = collections.defaultdict(list)
        self._locals: dict[ast.AST, set[str]] = collections.defaultdict(set)
        self._modules = {each.asname or each.name for each in source.parents if isinstance(each, ast.alias)}
        for node in source.parents:
            if isinstance(node, ast.arg | ast.FunctionDef) or isinstance(getattr(node, "ctx", None), ast.Store):
                name = getattr(node, "id", None) or getattr(node, "arg", None) or getattr(node, "name", "")
                self._locals[source.scope_of(node)].add(name)
        for node in source.parents:
            if isinstance(node, ast.Global | ast.Nonlocal):
                self._locals[source.scope_of(node)].difference_update(node.names)
        self._locals.pop(source.tree, None)
        for node in source.parents:
            self._read(node)

    def _variable(self, node: ast.AST, name: str) -> Hashable:
        """Globals and attributes go by their names alone, since other files may know them."""
        scopes = () if isinstance(node, ast.Attribute) else self._source.ancestors(node)
        return next(((scope, name) for scope in scopes if name in self._locals.get(scope, ())), name)

    def premises(self, node: ast.AST | None) -> Iterator[Hashable]:
        """If any of these is so, the expression may be made from a stripped value."""
        if node is None or isinstance(node, ast.Compare | ast.JoinedStr | ast.Constant):
            return
        if isinstance(node, ast.Call) and _name_of(node.func) in _functions.CUTTING_NAMES:
            return
        if isinstance(node, ast.Attribute) and node.attr in _functions.LAYOUT:
            return
        yield (Fact.HOLDS, self._variable(node, _name_of(node))) if isinstance(node, ast.Name | ast.Attribute) else node
        ignored = getattr(node, "slice", None), getattr(node, "test", None)
        for part in ast.iter_child_nodes(node):
            if part not in ignored and isinstance(part, ast.expr | ast.keyword):
                yield from self.premises(part)

    def viewed(self, node: ast.AST | None) -> Iterator[Hashable]:
        """The variables whose arrays the expression may share memory with."""
        parts: Iterable[ast.AST] = ()
        if isinstance(node, ast.Attribute) and node.attr in _VIEWING_ATTRIBUTES:
            parts = [node.value]
        if isinstance(node, ast.Name | ast.Attribute):
            yield self._variable(node, _name_of(node))
        elif isinstance(node, ast.Subscript | ast.Starred | ast.NamedExpr | ast.keyword):
            parts = [node.value]
        elif isinstance(node, ast.Tuple | ast.List | ast.Dict | ast.IfExp | ast.BoolOp):
            parts = ast.iter_child_nodes(node)
        elif isinstance(node, ast.ListComp | ast.GeneratorExp):
            parts = [node.elt]
        elif isinstance(node, ast.Call):
            yield self._variable(node.func, _name_of(node.func)), "result"
            if _name_of(node.func) in _VIEWING_CALLS:
                parts = self._operands(node)
        for part in parts:
            yield from self.viewed(part)

    def _operands(self, call: ast.Call) -> list[ast.expr]:
        """A method's object, and else the arguments."""
        owner = getattr(call.func, "value", None)
        return call.args if owner is None or _sites.spell(owner) in self._modules else [owner]

    def _imply(self, premises: Iterable[Hashable], consequence: Hashable) -> None:
        for premise in premises:
            self.consequences[premise].append(consequence)

    def _alias(self, variable: Hashable, original: Hashable) -> None:
        self._imply([(Fact.STORED, variable)], (Fact.STORED, original))
        self._imply([(Fact.CHANGED, original)], (Fact.CHANGED, variable))

    def _bind(self, variable: Hashable, value: ast.AST | None) -> None:
        self._imply(self.premises(value), (Fact.HOLDS, variable))
        for original in self.viewed(value):
            self._alias(variable, original)

    def _store(self, target: ast.AST, premises: list[Hashable]) -> None:
        for variable in self.viewed(target):
            self._imply(premises, (Fact.STORED, variable))

    def _assign(self, target: ast.AST, value: ast.AST | None) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            values = value.elts if isinstance(value, ast.Tuple) else []
            for k, part in enumerate(target.elts):
                self._assign(part, values[k] if len(values) == len(target.elts) else value)
        elif isinstance(target, ast.Subscript):
            self._store(target, [target, *self.premises(value)])
        else:
            for variable in self.viewed(target):
                self._bind(variable, value)

    def _read_call(self, call: ast.Call) -> None:
        name, arguments = _name_of(call.func), [*call.args, *call.keywords]
        for k, argument in enumerate(arguments):
            self._bind((self._variable(call.func, name), getattr(argument, "arg", k)), argument)
        written: list[ast.AST] = [each for each in call.keywords if each.arg == "out"]
        if isinstance(ufunc := vars(np).get(name), np.ufunc):
            written += call.args[ufunc.nin :]
        if name in _functions.WRITING_NAMES or name in ("fill", "at", "setitem") or name.endswith("_"):
            written += call.args[:1] if name == "at" else self._operands(call)[:1]
        premises = [call, *(each for argument in arguments for each in self.premises(argument))]
        for target in written:
            self._store(target, premises)
        if name in ADDING_METHODS and (holders := self._operands(call)) is not call.args:
            for variable in self.viewed(holders[0]):
                self._imply(premises, (Fact.HOLDS, variable))

    def _function_variable(self, function: ast.AST) -> Hashable:
        owner, name = self._source.parents[function], getattr(function, "name", "")
        if isinstance(owner, ast.ClassDef):
            return owner.name if name == "__init__" else name
        return self._variable(function, name)

    def _read_function(self, function: ast.FunctionDef) -> None:
        variable, parameters = self._function_variable(function), _sites.parameters_of(function)
        is_method = isinstance(self._source.parents[function], ast.ClassDef)
        is_method &= "staticmethod" not in map(_name_of, function.decorator_list)
        for k, (name, default) in enumerate(parameters.items(), -is_method):
            self._bind((function, name), default)
            for argument in (variable, k), (variable, name):
                self._imply([(Fact.HOLDS, argument)], (Fact.HOLDS, (function, name)))
                self._alias((function, name), argument)

    def _read(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            variable = self._variable(node, _name_of(node))
            if (Fact.CHANGED, variable) not in self.consequences[Fact.STORED, variable]:
                self._imply([(Fact.STORED, variable)], (Fact.CHANGED, variable))
                self._imply([(Fact.CHANGED, variable)], (Fact.HOLDS, variable))
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, node.value)
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr):
            self._assign(node.target, node.value)
        elif isinstance(node, ast.AugAssign):
            self._store(node.target, [node, *self.premises(node.value)])
        elif isinstance(node, ast.For | ast.comprehension):
            self._assign(node.target, node.iter)
        elif isinstance(node, ast.Call):
            self._read_call(node)
        elif isinstance(node, ast.FunctionDef):
            self._read_function(node)
        elif isinstance(node, ast.Return | ast.Yield):
            variable = self._function_variable(self._source.scope_of(node))
            self._imply(self.premises(node.value), (Fact.HOLDS, variable))
            self._bind((variable, "result"), node.value)


_rules_of = functools.lru_cache(maxsize=32)(_Rules)


class Spread:
    def __init__(self) -> None:
        self._rules: dict[Source, _Rules] = {}
        self._facts: set[Hashable] = set()
        # Nothing is worked out until somebody asks.
        self._new_sources: list[Source] = []
        self._new_facts: list[Hashable] = []
        self._answers: dict[tuple[Fact, ast.AST], bool] = {}

    def add(self, stripping: ast.AST, sources: Iterable[Source]) -> None:
        """`sources` are those of its callers, and its own."""
        self._new_facts.append(stripping)
        self._new_sources += sources
        self._answers.clear()

    def _catch_up(self, *sources: Source) -> None:
        for each in (*sources, *self._new_sources):
            if each not in self._rules:
                self._rules[each] = _rules_of(each)
                self._new_facts += self._facts
                self._facts.clear()
                self._answers.clear()
        self._new_sources.clear()
        while self._new_facts:
            if (fact := self._new_facts.pop()) not in self._facts:
                self._facts.add(fact)
                for rules in self._rules.values():
                    self._new_facts += rules.consequences.get(fact, ())

    def reaches(self, source: Source, node: ast.AST) -> bool:
        """Whether the expression may be made from a stripped value."""
        if (Fact.HOLDS, node) not in self._answers:
            self._catch_up(source)
            premises = self._rules[source].premises(node)
            self._answers[Fact.HOLDS, node] = not self._facts.isdisjoint(premises)
        return self._answers[Fact.HOLDS, node]

    def may_have_changed(self, source: Source, node: ast.AST) -> bool:
        """Whether one may have been stored into the array that the expression stands for, even with the same bits."""
        if (Fact.CHANGED, node) not in self._answers:
            self._catch_up(source)
            variables = self._rules[source].viewed(node)
            self._answers[Fact.CHANGED, node] = any((Fact.CHANGED, each) in self._facts for each in variables)
        return self._answers[Fact.CHANGED, node]

    def may_have_changed_name(self, text: str) -> bool:
        """The same for a global or a chain of attributes."""
        self._catch_up()
        return (Fact.CHANGED, text.partition("[")[0].rpartition(".")[2]) in self._facts
