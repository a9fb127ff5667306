"""Translates expressions. Whatever involves no run-time value is simply evaluated by Python."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pullback.taichi._base import _state
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._struct_field import FIELDS, suggest_name
from pullback.taichi._kernels import _loops, _operators, _printing, _python_calls
from pullback.taichi._kernels._operators import is_run_time
from pullback.taichi._kernels._source import Source
from pullback.taichi._kernels._visitor import Visitor
from pullback.taichi._values import _intrinsics, _references, _scalars, _shapes
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._references import Inlined, Locals, Record, Reference, Tensor, load
from pullback.taichi._values._scalars import Expr

_ATOMICS = frozenset(map(id, _intrinsics.ATOMICS))


def unroll(iterable: Any) -> Iterator[Any]:
    build = _state.build()
    try:
        expected = operator.length_hint(iterable)
    except OverflowError:
        expected = sys.maxsize
    for item in iterable:
        build.count_unrolled(expected)
        yield item


@functools.lru_cache(maxsize=1024)
def _spelling(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else ast.unparse(node)


@dataclasses.dataclass(frozen=True)
class Hidden:
    """Takes the place of a value that it is an error to use."""

    reason: str


class Expressions(Visitor):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        # The line at which each name was first made a local.
        self._assigned: dict[str, int] = {}
        # The pieces of text in `print` and `assert`, where even static numbers are formatted as Taichi does.
        self._messages: set[ast.expr] = set()
        # What the newest run-time loop runs over.
        self._iterable: ast.expr | None = None
        self._reads = self._build.reads
        # The expressions of which only a part is wanted, such as `a` in `a.b`.
        self._holders: set[ast.expr] = set()

    def _holder(self, node: ast.expr) -> Any:
        self._holders.add(node)
        return self.visit(node)

    def _found(self, value: Any, node: ast.expr) -> Any:
        """`value` is what a name, an attribute or an item gave."""
        if node not in self._holders and not isinstance(value, Reference):
            self._reads.use(value)
            if type(value) is np.ndarray and value.ndim == 0 and value.dtype.kind in "biuf":
                return value[()]
        return value

    def message(self, node: ast.expr) -> Any:
        pending = [node]
        while pending:
            piece = pending.pop()
            self._messages.add(piece)
            if isinstance(piece, ast.JoinedStr):
                pending += piece.values
            elif isinstance(piece, ast.BinOp) and isinstance(piece.op, ast.Add):
                pending += piece.left, piece.right
        return self.value(node)

    def _is_text(self, node: ast.expr, operands: Any) -> bool:
        """Whether formatting these must be left to the kernel."""
        return node in self._messages or _printing.holds_run_time_value(operands)

    def values(self, nodes: list[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            found.extend(self.value(node.value) if isinstance(node, ast.Starred) else [self.value(node)])
        return found

    def is_static(self, node: ast.expr) -> bool:
        """Whether `node` is a call of `ti.static`."""
        if not isinstance(node, ast.Call):
            return False
        root = node.func
        while isinstance(root, ast.Attribute):
            root = root.value
        return isinstance(root, ast.Name) and self.scope_of(root.id) is None and self.visit(node.func) is _loops.static

    def holds_statically(self, node: ast.expr) -> bool:
        """The truth of a `ti.static` condition, by Python's rules: a field is true, and None is not."""
        condition = self.value(node)
        with self.blaming(node):
            return isinstance(condition, FIELDS) or bool(condition)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        scope = self.scope_of(node.id)
        if scope is not None:
            if type(value := scope[node.id]) is Hidden:
                raise NameError(value.reason)
            return self._named(value, node)
        value = self.source.lookup(node.id, itertools.chain(*self.scopes))
        self._reads.name(self.source.function, node.id)
        if self._assigned.get(node.id, node.lineno) < node.lineno and not isinstance(value, FIELDS):
            raise NameError(
                f"the local {node.id} of line {self._assigned[node.id]} ended with its block, and this would be the "
                "global; create the local before the block, or give it another name"
            )
        return self._named(value, node)

    def _named(self, value: Any, node: ast.expr) -> Any:
        if not isinstance(value, FIELDS):
            return self._found(value, node)
        suggest_name(value, _spelling(node))
        return value

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.values(node.elts))

    def visit_List(self, node: ast.List) -> Any:
        return self.values(node.elts)

    def visit_Slice(self, node: ast.Slice) -> Any:
        return slice(*(None if part is None else self.value(part) for part in (node.lower, node.upper, node.step)))

    def visit_Set(self, node: ast.Set) -> Any:
        return set(self.values(node.elts))

    def visit_Dict(self, node: ast.Dict) -> Any:
        found: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            found.update(self.value(value) if key is None else {self.value(key): self.value(value)})
        return found

    def _comprehend(self, clauses: list[ast.comprehension], element: Callable[[], Any]) -> list[Any]:
        if not clauses:
            return [element()]
        found = []
        iterable = self.value(clauses[0].iter)
        with self.scope():
            for item in unroll(iterable):
                self.bind(clauses[0].target, item, self.give_name)
                if all(self.value(condition) for condition in clauses[0].ifs):
                    found += self._comprehend(clauses[1:], element)
        return found

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        return self._comprehend(node.generators, lambda: self.value(node.elt))

    visit_GeneratorExp = visit_ListComp

    def visit_DictComp(self, node: ast.DictComp) -> Any:
        return dict(self._comprehend(node.generators, lambda: (self.value(node.key), self.value(node.value))))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Any:
        parts = [self.visit(part) for part in node.values]
        return "".join(parts) if all(isinstance(part, str) for part in parts) else _printing.join(parts)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.value(node.value)
        spec = "" if node.format_spec is None else self.value(node.format_spec)
        if not isinstance(spec, str):
            raise TypeError("a width or a precision must be known while the kernel compiles")
        if self._is_text(node, value) and not isinstance(value, str):
            return _printing.formatted(value, spec)
        conversions: dict[int, Callable[[Any], str]] = {ord("r"): repr, ord("s"): str, ord("a"): ascii}
        return format(conversions[node.conversion](value) if node.conversion in conversions else value, spec)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self._holder(node.value)
        if isinstance(owner, Tensor):
            if components := _shapes.swizzle(node.attr):
                entries = [_references.entry_of(owner, k) for k in components]
                return entries[0] if len(entries) == 1 else Tensor((len(entries),), entries)
            if node.attr == "fill":
                return owner.store
        if isinstance(owner, (Locals, Record)):
            return owner.attribute(node.attr)
        owner = load(owner)
        if isinstance(owner, Expr):
            raise TypeError(f"a scalar has no attribute {node.attr!r}; use a ti. function, or make it a vector")
        if node.attr == "shape" and isinstance(owner, Field):
            return owner._storage.lengths
        return self._named(self._reads.getattr(owner, node.attr), node)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        owner = self._holder(node.value)
        key = self.value(node.slice)
        if isinstance(owner, (*FIELDS, _references.Table)):
            return owner._reference(key)
        if isinstance(owner, (Tensor, Matrix)):
            self._reads.whole(owner)
            return _references.entry_of(owner, tuple(key) if isinstance(key, (Matrix, list)) else key)
        if isinstance(owner, Record):
            return owner.members[key]
        if isinstance(owner, (Reference, Expr)):
            raise TypeError("a scalar cannot be indexed")
        if owner is None:
            raise TypeError(f"{_spelling(node.value)} is None; of fields, only those of floats have a .grad or a .dual")
        if isinstance(owner, np.ndarray) and any(map(is_run_time, key if isinstance(key, tuple) else [key])):
            raise TypeError(
                "a NumPy array from outside the kernel is a constant and needs static indices; pass it as an argument "
                "annotated with ti.types.ndarray()"
            )
        if isinstance(owner, Locals):
            return Locals(owner[key]) if isinstance(key, slice) else self._found(owner[key], node)
        return self._found(self._reads.getitem(owner, key), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return _operators.unary(node.op, self.value(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        # A loop, since a long sum nests as deeply as it has terms.
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        result = self.value(chain[-1].left)
        for link in reversed(chain):
            right = self.value(link.right)
            try:
                if isinstance(result, str) and isinstance(link.op, ast.Mod) and self._is_text(link, right):
                    result = _printing.percent(result, right)
                else:
                    result = _operators.binary(link.op, result, right)
            except Exception as cause:
                raise self.blame(cause, link) from None
        return result

    def visit_Compare(self, node: ast.Compare) -> Any:
        def compare(left: Any, link: int) -> Any:
            op, right = node.ops[link], self.value(node.comparators[link])
            by_identity = isinstance(op, (ast.Is, ast.IsNot))
            if not by_identity and not self._build.static_depth and any(isinstance(x, FIELDS) for x in (left, right)):
                raise TypeError("a whole field cannot be compared; index it, with [None] if it has no axes")
            if by_identity and is_run_time(left) and is_run_time(right):
                raise TypeError("`is` cannot compare run-time values; use ==")
            holds = _operators.binary(op, left, right)
            return (
                holds
                if link + 1 == len(node.ops)
                else _operators.logical(True, holds, lambda: compare(right, link + 1))
            )

        return compare(self.value(node.left), 0)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        result = self.value(node.values[0])
        for part in node.values[1:]:
            result = _operators.logical(isinstance(node.op, ast.And), result, functools.partial(self.value, part))
        return result

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.holds_statically(node.test) if self.is_static(node.test) else self.value(node.test)
        if isinstance(condition, Matrix):
            return _intrinsics.select(condition, self.value(node.body), self.value(node.orelse))
        if isinstance(condition, Expr):
            return _operators.lazy_choice(condition, lambda: self.value(node.body), lambda: self.value(node.orelse))
        return self.value(node.body if condition else node.orelse)

    def _argument(self, function: Any, parameter: int | str, node: ast.expr) -> Any:
        if function is _loops.static:
            # A list, a vector or a struct is aliased, not copied.
            found = self.visit(node)
            return found if isinstance(found, (Tensor, Locals, Record)) else load(found)
        if function is print:
            return self.message(node)
        if function is len or function is getattr or function is hasattr:
            return load(self._holder(node))
        if isinstance(function, Inlined):
            by_reference = function._takes_reference(parameter)
        else:
            by_reference = parameter in (0, "x") and id(function) in _ATOMICS
        return self._holder(node) if by_reference else self.value(node)

    def visit_Call(self, node: ast.Call) -> Any:
        function = self.value(node.func)
        if not callable(function):
            raise TypeError(f"{_scalars.describe(function)} cannot be called; index with [ ] and multiply with *")
        if isinstance(type(function).__call__, Inlined):
            function = self._reads.getattr(function, "__call__")
        self._build.static_depth += function is _loops.static
        args: list[Any] = []
        for part in node.args:
            if isinstance(part, ast.Starred):
                args.extend(self.value(part.value))
            else:
                args.append(self._argument(function, len(args), part))
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            if keyword.arg is None:
                kwargs.update(self.value(keyword.value))
            else:
                kwargs[keyword.arg] = self._argument(function, keyword.arg, keyword.value)
        self._build.static_depth -= function is _loops.static

        name = getattr(function, "__name__", "this")
        if isinstance(function, Inlined):
            result = function._inline(*args, **kwargs)
        elif function is range and node is self._iterable and not kwargs:
            result = _loops.kernel_range(*args, is_looped_over=True)
        elif function is super and not args:
            result = super(self.source.lookup("__class__"), next(iter(self.scopes[0].values())))
        elif (
            name == "format"
            and isinstance(getattr(function, "__self__", None), str)
            and self._is_text(node, [args, kwargs])
        ):
            result = _printing.format_method(function.__self__, args, kwargs)
        else:
            result = _python_calls.call(name, function, args, kwargs)
        self.mark(node.lineno)
        return result
