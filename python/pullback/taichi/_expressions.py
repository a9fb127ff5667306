"""Translates expressions. Whatever involves no run-time value is simply evaluated by Python."""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pullback.taichi import _functions, _loops, _matrix, _python_calls, _references, _scalars, _state
from pullback.taichi._errors import as_compilation_error, unsupported
from pullback.taichi._field import Field
from pullback.taichi._matrix import Matrix
from pullback.taichi._references import Tensor, load
from pullback.taichi._scalars import Expr, lower
from pullback.taichi._source import Source

MAX_UNROLLED_TRIPS = 100_000

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: lambda value: _functions.logical_not(value) if is_run_time(value) else not value,
}


class Inlined:
    """A callable whose arguments arrive unloaded, so that it can take some by reference."""

    def _inline(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _takes_reference(self, parameter: int | str) -> bool:
        raise NotImplementedError


def is_run_time(value: object) -> bool:
    return isinstance(value, Expr | Matrix)


def unroll(iterable: Any) -> Iterator[Any]:
    build = _state.build()
    for item in iterable:
        build.unrolled_trips += 1
        if build.unrolled_trips > MAX_UNROLLED_TRIPS or operator.length_hint(iterable) > MAX_UNROLLED_TRIPS:
            raise ValueError(f"the kernel unrolls more than {MAX_UNROLLED_TRIPS} trips, the limit; use a run-time loop")
        yield item


def _lazy_choice(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """Evaluates only the arm that a run-time scalar condition picks."""
    build = _state.build()

    def lowered(value: Any) -> Any:
        return _matrix.merge(lambda scalar, _: Expr(lower(scalar)), value, value)

    with build.run_time_control():
        build.builder.begin_if(lower(condition))
        from_first = lowered(first())
        build.builder.begin_else()
        from_second = lowered(second())
    pairs: list[tuple[Expr, Expr]] = []

    def collect(a: Expr, b: Expr) -> int:
        pairs.append((a, b))
        return 0

    _matrix.merge(collect, from_first, from_second)
    results = iter(build.builder.end_if([a.value for a, _ in pairs], [b.value for _, b in pairs]))
    return _matrix.merge(lambda *_: Expr(next(results)), from_first, from_second)


def _logical(is_and: bool, left: Any, right: Callable[[], Any]) -> Any:
    """`and` and `or`: short-circuit on scalars, elementwise on vectors."""
    if isinstance(left, Matrix):
        return _functions.select(left, right(), left) if is_and else _functions.select(left, left, right())
    if isinstance(left, Expr):
        return _lazy_choice(left, right, lambda: left) if is_and else _lazy_choice(left, lambda: left, right)
    return right() if bool(left) == is_and else left


def _describe_construct(node: ast.AST) -> str:
    spellings: dict[type, str] = {
        ast.Delete: "`del`",
        ast.Dict: "a dict",
        ast.DictComp: "a dict comprehension",
        ast.FunctionDef: "a nested function",
        ast.GeneratorExp: "a generator expression",
        ast.JoinedStr: "an f-string",
        ast.NamedExpr: "`:=`",
    }
    return spellings.get(type(node), f"`{type(node).__name__.lower()}`") + " in a kernel"


class Expressions:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.scopes: list[dict[str, Any]] = [{}]
        self._line = source.tree.lineno
        # The line at which each name was first made a local.
        self._assigned: dict[str, int] = {}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self.scopes.append({})
        try:
            yield
        finally:
            self.scopes.pop()

    def scope_of(self, name: str) -> dict[str, Any] | None:
        return next((scope for scope in reversed(self.scopes) if name in scope), None)

    def mark(self, line: int) -> None:
        self._line = line
        _state.build().position = self.source.file, line
        _state.builder().set_position(self.source.file, line, self.source.line(line).lstrip())

    def visit(self, node: ast.stmt | ast.expr) -> Any:
        """For an expression that names a place, gives a reference to it."""
        outer = self._line
        try:
            if node.lineno != outer or isinstance(node, ast.stmt):
                self.mark(node.lineno)
            method = getattr(self, "visit_" + type(node).__name__, None)
            if method is None:
                unsupported(_describe_construct(node))
            result = method(node)
            if self._line != outer:
                self.mark(outer)
            return result
        except Exception as cause:
            raise self.blame(cause, node) from None

    def blame(self, cause: Exception, node: ast.stmt | ast.expr | ast.arg) -> Exception:
        """Adds the innermost node of each function on the way out."""
        error = as_compilation_error(cause)
        if getattr(error, "_blamed_by", None) is not self:
            error._places.append(self.source.show(node))
            error.__dict__["_blamed_by"] = self
        return error

    @contextlib.contextmanager
    def blaming(self, node: ast.stmt | ast.expr) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            raise self.blame(cause, node) from None

    def value(self, node: ast.expr) -> Any:
        result = self.visit(node)
        with self.blaming(node):
            return load(result)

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

    def bind(self, target: ast.expr, value: Any, bind_one: Callable[[ast.expr, Any], None]) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            return bind_one(target, value)
        if not isinstance(value, (*_matrix.SEQUENCES, Matrix)) or len(value) != len(target.elts):
            raise ValueError(f"cannot unpack {_scalars.describe(value)} into {len(target.elts)} names")
        for part, member in zip(target.elts, value, strict=True):
            self.bind(part, member, bind_one)
        return None

    def give_name(self, target: ast.expr, value: Any) -> None:
        if not isinstance(target, ast.Name):
            raise TypeError("this target must be a plain name")
        self.scopes[-1][target.id] = value

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        scope = self.scope_of(node.id)
        if scope is not None:
            return self._named(scope[node.id], node)
        value = self.source.lookup(node.id)
        if self._assigned.get(node.id, node.lineno) < node.lineno and not isinstance(value, Field):
            _state.build().warn(
                f"this {node.id} is the global, since the local of line {self._assigned[node.id]} ended with its "
                "block; create the local before the block"
            )
        return self._named(value, node)

    @staticmethod
    def _named(value: Any, node: ast.expr) -> Any:
        if isinstance(value, Field):
            value._storage.suggest_name(ast.unparse(node))
        return value

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.values(node.elts))

    def visit_List(self, node: ast.List) -> Any:
        return self.values(node.elts)

    def visit_Slice(self, node: ast.Slice) -> Any:
        return slice(*(None if part is None else self.value(part) for part in (node.lower, node.upper, node.step)))

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        def generate(clauses: list[ast.comprehension]) -> Iterator[Any]:
            if not clauses:
                yield self.value(node.elt)
                return
            for item in unroll(self.value(clauses[0].iter)):
                self.bind(clauses[0].target, item, self.give_name)
                if all(self.value(condition) for condition in clauses[0].ifs):
                    yield from generate(clauses[1:])

        with self.scope():
            return list(generate(node.generators))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        if isinstance(owner, Tensor) and (components := _matrix.swizzle(node.attr)):
            entries = [_references.entry_of(owner, k) for k in components]
            return entries[0] if len(entries) == 1 else Tensor((len(entries),), entries)
        if isinstance(owner, _references.Locals):
            return owner.attribute(node.attr)
        return self._named(getattr(load(owner), node.attr), node)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        owner = self.visit(node.value)
        key = self.value(node.slice)
        if isinstance(owner, Field):
            return owner._reference(key)
        if isinstance(owner, Tensor | Matrix):
            return _references.entry_of(owner, tuple(key) if isinstance(key, Matrix) else key)
        if isinstance(owner, _references.Reference | Expr):
            raise TypeError("a scalar cannot be indexed")
        if isinstance(owner, np.ndarray) and any(map(is_run_time, key if isinstance(key, tuple) else [key])):
            raise TypeError(
                "a NumPy array from outside the kernel is a constant and needs static indices; pass it as an argument "
                "annotated with ti.types.ndarray()"
            )
        found = owner[key]
        return _references.Locals(found) if isinstance(owner, _references.Locals) and isinstance(key, slice) else found

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return OPERATORS[type(node.op)](self.value(node.operand))

    @staticmethod
    def operate(op: ast.AST, left: Any, right: Any) -> Any:
        if is_run_time(left) or is_run_time(right):
            left, right = _matrix.as_tensor(left), _matrix.as_tensor(right)
            for operand in (left, right):
                if isinstance(operand, Field):
                    raise TypeError(f"{operand!r} is a whole field; index it, with [None] if it has no axes")
        return OPERATORS[type(op)](left, right)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        # A loop, since a long sum nests as deeply as it has terms.
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        result = self.value(chain[-1].left)
        for link in reversed(chain):
            right = self.value(link.right)
            with self.blaming(link):
                result = self.operate(link.op, result, right)
        return result

    def visit_Compare(self, node: ast.Compare) -> Any:
        def compare(left: Any, link: int) -> Any:
            op, right = node.ops[link], self.value(node.comparators[link])
            if not isinstance(op, ast.Is | ast.IsNot) and (isinstance(left, Field) or isinstance(right, Field)):
                raise TypeError("a whole field cannot be compared; index it, with [None] if it has no axes")
            if isinstance(op, ast.Is | ast.IsNot) and is_run_time(left) and is_run_time(right):
                raise TypeError("`is` cannot compare run-time values; use ==")
            holds = self.operate(op, left, right)
            return holds if link + 1 == len(node.ops) else _logical(True, holds, lambda: compare(right, link + 1))

        return compare(self.value(node.left), 0)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        result = self.value(node.values[0])
        for part in node.values[1:]:
            result = _logical(isinstance(node.op, ast.And), result, functools.partial(self.value, part))
        return result

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.value(node.test)
        if isinstance(condition, Matrix):
            return _functions.select(condition, self.value(node.body), self.value(node.orelse))
        if isinstance(condition, Expr):
            return _lazy_choice(condition, lambda: self.value(node.body), lambda: self.value(node.orelse))
        return self.value(node.body if condition else node.orelse)

    def visit_Call(self, node: ast.Call) -> Any:
        function = self.value(node.func)

        def argument(parameter: int | str, expression: ast.expr) -> Any:
            if function is _loops.static:
                # A list or a vector is aliased, not copied.
                found = self.visit(expression)
                return found if isinstance(found, Tensor | _references.Locals) else load(found)
            if isinstance(function, Inlined):
                by_reference = function._takes_reference(parameter)
            else:
                by_reference = parameter in (0, "x") and any(function is atomic for atomic in _functions.ATOMICS)
            return self.visit(expression) if by_reference else self.value(expression)

        build = _state.build()
        build.static_depth += function is _loops.static
        args: list[Any] = []
        for part in node.args:
            args.extend(self.value(part.value) if isinstance(part, ast.Starred) else [argument(len(args), part)])
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            name = keyword.arg
            kwargs.update(self.value(keyword.value) if name is None else {name: argument(name, keyword.value)})
        build.static_depth -= function is _loops.static

        if isinstance(function, Inlined):
            result = function._inline(*args, **kwargs)
        else:
            result = _python_calls.call(getattr(function, "__name__", "this"), function, args, kwargs)
        self.mark(node.lineno)
        return result
