"""Translates the body of a kernel or a `ti.func`."""

from __future__ import annotations

import ast
import enum
from typing import Any

from pullback import _core
from pullback.taichi import _dtypes, _functions, _loops, _matrix, _references, _scalars, _state
from pullback.taichi._errors import TaichiSyntaxError, unsupported
from pullback.taichi._expressions import Expressions, unroll
from pullback.taichi._matrix import Matrix, Vector
from pullback.taichi._references import Local, Locals, Tensor
from pullback.taichi._scalars import Expr, lower
from pullback.taichi._source import Source

_ATOMIC_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}


class Jump(enum.Enum):
    """How a statement is certain to end. What follows it is not translated."""

    BREAK = enum.auto()
    CONTINUE = enum.auto()
    RETURN = enum.auto()


def conform(value: Any, annotation: Any) -> Any:
    """Converts a value as an annotation asks."""
    if _dtypes.is_dtype(annotation):
        return _functions.cast(value, annotation)
    members = getattr(annotation, "__args__", annotation)
    if not isinstance(members, tuple):
        raise TypeError(f"the annotation {annotation!r} must be a scalar type such as ti.f32, or a tuple of them")
    if not isinstance(value, tuple | list) or len(value) != len(members):
        raise ValueError(f"expected {len(members)} values but got {_scalars.describe(value)}")
    return tuple(map(conform, value, members))


def _choose(condition: Expr, first: Any, second: Any) -> Any:
    if not isinstance(first, list | tuple) and not isinstance(second, list | tuple):
        return _functions.select(condition, first, second)
    if not isinstance(first, list | tuple) or not isinstance(second, list | tuple) or len(first) != len(second):
        raise ValueError("the return statements give different numbers of values")
    return tuple(_choose(condition, a, b) for a, b in zip(first, second, strict=True))


class Body(Expressions):
    def __init__(self, source: Source, arguments: dict[str, Any], result_annotation: Any) -> None:
        super().__init__(source)
        self.scopes[0].update(arguments)
        self._builder = _state.builder()
        self._result_annotation = result_annotation
        self._whole = self._builder.begin_scope()
        self._run_time_depth = 0
        # For each loop around the current statement: the scopes that `break` and `continue` leave if it is unrolled.
        self._loops: list[tuple[_core.Scope, _core.Scope, int] | None] = []
        # For each `return` of a value under run-time control: whether it ran, and where it left the value.
        self._early_returns: list[tuple[Local, Any]] = []
        self._left_early = False
        self._result: Any = None

    def translate(self) -> Any:
        """Gives what the function returns."""
        jump = self.block(self.source.tree.body)
        self._builder.end_scope()
        if not self._early_returns:
            return self._result
        try:
            if jump is not Jump.RETURN:
                raise TaichiSyntaxError("some paths return a value, but this one ends without `return`")
            result = _references.load(self._early_returns[-1][1])
            for taken, value in reversed(self._early_returns[:-1]):
                result = _choose(taken.load(), _references.load(value), result)
            return result
        except Exception as cause:
            raise self.blame(cause, self.source.tree.body[-1]) from None

    def block(self, statements: list[ast.stmt]) -> Jump | None:
        for statement in statements:
            if jump := self.visit(statement):
                assert isinstance(jump, Jump)
                return jump
        return None

    def run_time_block(self, statements: list[ast.stmt]) -> Jump | None:
        self._run_time_depth += 1
        with self.scope():
            jump = self.block(statements)
        self._run_time_depth -= 1
        return jump

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name) and self.scope_of(target.id) is None:
            if value is None:
                raise TypeError(f"{target.id} is assigned None; a function that gives a value needs `return`")
            self.give_name(target, _references.declare(value))
        else:
            _references.store(self.visit(target), value)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self.bind(target, value, self.give_name if self.is_static(node.value) else self._assign)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._assign(
            node.target, conform(0 if node.value is None else self.value(node.value), self.value(node.annotation))
        )

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        target = _references.require_reference(self.visit(node.target))
        value = self.value(node.value)
        if op := _ATOMIC_OPERATORS.get(type(node.op)):
            target.update(op, value)
        else:
            target.store(self.operate(node.op, target.load(), value))

    def _condition(self, node: ast.expr) -> _core.Value:
        condition = self.value(node)
        try:
            if isinstance(condition, Matrix):
                bool(condition)
            return self._builder.truth(lower(condition))
        except Exception as cause:
            raise self.blame(cause, node) from None

    def visit_If(self, node: ast.If) -> Jump | None:
        if self.is_static(node.test):
            return self.block(node.body if self.value(node.test) else node.orelse)
        self._builder.begin_if(self._condition(node.test))
        first = self.run_time_block(node.body)
        self._builder.begin_else()
        second = self.run_time_block(node.orelse)
        self._builder.end_if([], [])
        return Jump.RETURN if first is second is Jump.RETURN else None

    def _loop_body(self, node: ast.For | ast.While) -> None:
        self._loops.append(None)
        self.run_time_block(node.body)
        self._loops.pop()
        self._builder.end_loop()

    def visit_For(self, node: ast.For) -> Jump | None:
        if node.orelse:
            unsupported("`else` after a loop")
        if self.is_static(node.iter):
            return self._unroll(node)
        build = _state.build()
        serial, build.next_loop_is_serial = build.next_loop_is_serial, False
        try:
            space = _loops.index_space(self.value(node.iter))
        except Exception as cause:
            raise self.blame(cause, node.iter) from None
        ranges = [(lower(begin), lower(end)) for begin, end in space.bounds]
        names = len(node.target.elts) if isinstance(node.target, ast.Tuple) else 1
        if not space.grouped and names != len(ranges):
            raise ValueError(
                f"the loop names {names} indices but runs over {len(ranges)} axes; ti.grouped gives one vector"
            )
        indices = [Expr(index) for index in self._builder.begin_for(ranges, serial)]
        with self.scope():
            if space.grouped:
                self.bind(node.target, Vector._of((len(indices),), indices), self.give_name)
            else:
                self.bind(node.target, indices if isinstance(node.target, ast.Tuple) else indices[0], self.give_name)
            self._loop_body(node)
        return None

    def _unroll(self, node: ast.For) -> Jump | None:
        iterable = self.value(node.iter)
        whole = self._builder.begin_scope()
        jump = None
        for item in unroll(iterable):
            if isinstance(iterable, _loops.IndexSpace) and isinstance(node.target, ast.Name) and not iterable.grouped:
                (item,) = item
            self._loops.append((whole, self._builder.begin_scope(), self._run_time_depth))
            with self.scope():
                self.bind(node.target, item, self.give_name)
                jump = self.block(node.body)
            self._loops.pop()
            self._builder.end_scope()
            if jump in (Jump.BREAK, Jump.RETURN):
                break
        self._builder.end_scope()
        return jump if jump is Jump.RETURN else None

    def visit_While(self, node: ast.While) -> Jump | None:
        if node.orelse:
            unsupported("`else` after a loop")
        self._builder.begin_while()
        self._builder.begin_if(self._condition(node.test))
        self._builder.begin_else()
        self._builder.break_loop()
        self._builder.end_if([], [])
        self._loop_body(node)
        endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        return Jump.RETURN if endless and not any(isinstance(inner, ast.Break) for inner in ast.walk(node)) else None

    def _jump(self, jump: Jump) -> Jump:
        unrolled = self._loops[-1]
        if unrolled is None:
            (self._builder.break_loop if jump is Jump.BREAK else self._builder.continue_loop)()
        elif unrolled[2] != self._run_time_depth:
            self._builder.leave(unrolled[0 if jump is Jump.BREAK else 1])
        return jump

    def visit_Break(self, node: ast.Break) -> Jump:
        return self._jump(Jump.BREAK)

    def visit_Continue(self, node: ast.Continue) -> Jump:
        return self._jump(Jump.CONTINUE)

    def _carry_out(self, value: Any) -> Any:
        """Stores `value` in locals that outlive the function's body."""
        if isinstance(value, list | tuple):
            return Locals(map(self._carry_out, value))
        shape = _matrix.shape_of(value)
        entries: list[_references.Reference] = []
        for entry in _matrix.entries_for(shape, value):
            entries.append(Local(self._builder.declare_before(self._whole, _scalars.type_of(entry))))
            entries[-1].store(entry)
        return Tensor(shape, entries) if shape else entries[0]

    def visit_Return(self, node: ast.Return) -> Jump:
        value = None if node.value is None else self.value(node.value)
        if value is not None and self._result_annotation is not None:
            value = conform(value, self._result_annotation)
        if self._run_time_depth == 0 and not self._loops and not self._left_early:
            self._result = value
            return Jump.RETURN
        if self._left_early and (value is None) != (not self._early_returns):
            raise TaichiSyntaxError("some return statements give a value and others do not")
        if value is not None:
            self._early_returns.append((self._carry_out(True), self._carry_out(value)))
        self._left_early = True
        self._builder.leave(self._whole)
        return Jump.RETURN
