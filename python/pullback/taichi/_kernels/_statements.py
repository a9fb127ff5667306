"""Translates the body of a kernel or a `ti.func`."""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._base._errors import TaichiSyntaxError, unsupported
from pullback.taichi._fields._struct_field import FIELDS, suggest_name
from pullback.taichi._kernels import _loops, _operators, _printing
from pullback.taichi._kernels._expressions import Expressions, Hidden, unroll
from pullback.taichi._kernels._source import Source
from pullback.taichi._values import _dtypes, _matrix, _references, _scalars, _structs
from pullback.taichi._values._annotations import assemble, is_value_type, scalar_types
from pullback.taichi._values._conversions import conform
from pullback.taichi._values._matrix import Vector
from pullback.taichi._values._references import Local, Locals, Record, Tensor
from pullback.taichi._values._scalars import Expr, lower

_ATOMIC_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}


class Jump(enum.Enum):
    """How a statement is certain to end. What follows it is not translated."""

    BREAK = enum.auto()
    CONTINUE = enum.auto()
    RETURN = enum.auto()


@dataclasses.dataclass(eq=False)
class _Loop:
    """A loop around the current statement."""

    # If it is unrolled, the scopes that `break` and `continue` leave.
    whole: _core.Scope | None = None
    trip: _core.Scope | None = None
    # How many run-time blocks are around the loop.
    depth: int = 0
    may_break: bool = False
    may_continue: bool = False


class Body(Expressions):
    def __init__(self, source: Source, arguments: dict[str, Any], conform_result: Callable[[Any], Any]) -> None:
        super().__init__(source)
        for name, value in arguments.items():
            if isinstance(value, FIELDS) and (known := source.global_name_of(value)):
                # Messages about other kernels use the name too, where this parameter's would mean nothing.
                suggest_name(value, known)
            # As in Taichi, the members of a struct can be assigned even where it is no local.
            is_copied = isinstance(value, _structs.Struct) and _printing.holds_run_time_value(value)
            self.scopes[0][name] = _references.declare(value) if is_copied else value
        self._conform_result = conform_result
        self._whole = self._builder.begin_scope()
        self._run_time_depth = 0
        self._loops: list[_Loop] = []
        # For each `return` of a value under run-time control: whether it ran, and where it left the value.
        self._early_returns: list[tuple[Local, Any]] = []
        self._left_early = False
        self._result: Any = None
        self._return_line = source.tree.lineno

    def translate(self) -> Any:
        """Gives what the function returns."""
        with self._build.block():
            jump = self.block(self.source.tree.body)
            if jump is not Jump.RETURN and self._early_returns and self._build.real_func_depth:
                # It may well return from every loop that it enters.
                self.mark(self.source.tree.lineno)
                _printing.fail(f"{self.source.function.__name__} has ended without `return`")
                jump = Jump.RETURN
        self._builder.end_scope()
        self._build.settle(self._whole)
        self.mark(self._return_line)
        if not self._early_returns:
            return self._result
        with self.blaming(self.source.tree.body[-1]):
            if jump is not Jump.RETURN:
                raise TaichiSyntaxError("some paths return a value, but this one ends without `return`")
            result = _references.load(self._early_returns[-1][1])
            for taken, value in reversed(self._early_returns[:-1]):
                choose = functools.partial(_scalars.select, taken.load())
                result = _structs.merge(choose, _references.load(value), result)
            return result

    def block(self, statements: list[ast.stmt]) -> Jump | None:
        for statement in statements:
            if jump := self.visit(statement):
                assert isinstance(jump, Jump)
                return jump
        return None

    def run_time_block(self, statements: list[ast.stmt]) -> Jump | None:
        self._run_time_depth += 1
        with self.scope(), self._build.run_time_control():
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
                cure = "a function that gives a value needs `return`"
                value = Hidden(f"{target.id} is assigned None on line {target.lineno}; {cure}")
            self.give_name(target, _references.declare(value))
            self._assigned.setdefault(target.id, target.lineno)
        else:
            _references.store(self.visit(target), value)

    def _alias(self, target: ast.expr, value: Any) -> None:
        """Assigns the result of `ti.static`, which stays a compile-time value unless the target is a run-time place."""
        if isinstance(target, ast.Name):
            scope = self.scope_of(target.id)
            if scope is None or not isinstance(scope[target.id], _references.Reference | Locals):
                if scope is not None and scope is not self.scopes[-1] and scope[target.id] is not value:
                    # Python would go on with the new value and Taichi with the old, so neither is assumed.
                    scope[target.id] = Hidden(
                        f"line {target.lineno} made a new {target.id}, which ended with its block and left this one as "
                        "it was; give the new one another name"
                    )
                return self.give_name(target, value)
        return self._assign(target, _references.load(value))

    def visit_Assign(self, node: ast.Assign) -> None:
        evaluate, assign = (self.visit, self._alias) if self.is_static(node.value) else (self.value, self._assign)
        value = evaluate(node.value)
        if value is None and isinstance(node.value, ast.IfExp):
            # As in `a = SharedArray(...) if ti.static(wanted) else None`.
            assign = self._alias
        for target in node.targets:
            self.bind(target, value, assign)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        annotation = self.value(node.annotation)
        if node.value is None and is_value_type(annotation):
            value = assemble(annotation, (0 for _ in scalar_types(annotation)))
        else:
            value = 0 if node.value is None else self.value(node.value)
        self._assign(node.target, conform(value, annotation))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self._assign(node.target, self.value(node.value))
        return self.value(node.target)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        target = _references.require_reference(self.visit(node.target))
        value = self.value(node.value)
        if op := _ATOMIC_OPERATORS.get(type(node.op)):
            target.update(op, value)
        else:
            target.store(_operators.binary(node.op, target.load(), value))

    def visit_Assert(self, node: ast.Assert) -> None:
        self._builder.begin_if(self._condition(node.test))
        self._builder.begin_else()
        with self.scope(), self._build.run_time_control():
            message = ast.unparse(node.test) if node.msg is None else self.message(node.msg)
            # As in Taichi, only debug=True checks assertions. The rest is dead code then, but for its effects.
            if _state.context().debug:
                _printing.fail(message)
        self._builder.end_if([], [])

    def _condition(self, node: ast.expr) -> _core.Value:
        self.mark(node.lineno)
        condition = self.value(node)
        with self.blaming(node):
            if not _scalars.is_scalar(condition):
                bool(condition)
            return self._builder.truth(lower(condition))

    def visit_If(self, node: ast.If) -> Jump | None:
        # A loop, since `elif` nests as deeply as the chain is long.
        jumps: list[Jump | None] = []
        rest: list[ast.stmt] = [node]
        while len(rest) == 1 and isinstance(arm := rest[0], ast.If):
            if self.is_static(arm.test):
                rest = arm.body if self.holds_statically(arm.test) else arm.orelse
                continue
            self._builder.begin_if(self._condition(arm.test))
            jumps.append(self.run_time_block(arm.body))
            self._builder.begin_else()
            self._build.doubt(node)
            rest = arm.orelse
        if not jumps:
            with self.scope():
                return self.block(rest)
        last = self.run_time_block(rest)
        self._build.settle(node)
        for _ in jumps:
            self._builder.end_if([], [])
        return Jump.RETURN if all(jump is Jump.RETURN for jump in (*jumps, last)) else None

    def _loop_body(self, node: ast.For | ast.While, is_sparse: bool = False) -> _Loop:
        self._loops.append(_Loop())
        self.run_time_block(node.body)
        self._build.sparse.end_for() if is_sparse else self._builder.end_loop()
        self._build.settle(self._loops[-1])
        return self._loops.pop()

    def _name_index(self, target: ast.expr, index: Any) -> None:
        if isinstance(target, ast.Name) and target.id != "_" and self.scope_of(target.id) is not None:
            raise TaichiSyntaxError(f"{target.id} already names a local or an argument; give the index another name")
        self.give_name(target, _references.declare(index))

    def visit_For(self, node: ast.For) -> Jump | None:
        if node.orelse:
            unsupported("`else` after a loop", "set a flag before `break`, and test it after the loop")
        if self.is_static(node.iter):
            return self._unroll(node)
        serial = self._build.next_loop_is_serial or self._build.real_func_depth > 0
        self._build.next_loop_is_serial = False
        block_size, self._build.next_block_size = self._build.next_block_size, _core.DEFAULT_BLOCK_SIZE
        self._iterable = node.iter
        with self.blaming(node.iter):
            space = _loops.index_space(self.value(node.iter))
            ranges = [(lower(begin), lower(end)) for begin, end in space.bounds]
        unpacks = isinstance(node.target, ast.Tuple)
        names = len(node.target.elts) if isinstance(node.target, ast.Tuple) else 1
        if not space.grouped and names != len(ranges):
            raise ValueError(
                f"the loop names {names} indices but runs over {len(ranges)} axes; ti.grouped gives one vector"
            )
        if space.node is not None:
            indices = space.node._begin_for(serial)
        else:
            indices = [Expr(index) for index in self._builder.begin_for(ranges, serial, block_size)]
        if space.stride is not None:
            indices = [_scalars.convert(space.stride[0] + indices[0] * space.stride[1], _dtypes.i32)]
        with self.scope():
            value = Vector._of((len(indices),), indices) if space.grouped else indices if unpacks else indices[0]
            self.bind(node.target, value, self._name_index)
            self._loop_body(node, is_sparse=space.node is not None)
        return None

    def _unroll(self, node: ast.For) -> Jump | None:
        iterable = self.visit(node.iter)
        # The body may change a list, so each member is read when its trip begins.
        members = iterable if isinstance(iterable, Locals) else _references.load(iterable)
        loop = _Loop(whole=self._builder.begin_scope(), depth=self._run_time_depth)
        self._loops.append(loop)
        ending = None
        for item in unroll(members):
            if isinstance(iterable, _loops.IndexSpace) and isinstance(node.target, ast.Name) and not iterable.grouped:
                item = item[0] if len(item) == 1 else item
            loop.trip, loop.may_continue = self._builder.begin_scope(), False
            with self.scope():
                self.bind(node.target, item if isinstance(item, Locals) else _references.load(item), self.give_name)
                jump = self.block(node.body)
            self._builder.end_scope()
            self._build.settle(loop.trip)
            # A run-time `continue` can pass over the jump that ends the trip's text, and then the next trip runs.
            if jump in (Jump.BREAK, Jump.RETURN) and not loop.may_continue:
                ending = jump
                break
        self._loops.pop()
        self._builder.end_scope()
        self._build.settle(loop.whole)
        return Jump.RETURN if ending is Jump.RETURN and not loop.may_break else None

    def visit_While(self, node: ast.While) -> Jump | None:
        if node.orelse:
            unsupported("`else` after a loop", "set a flag before `break`, and test it after the loop")
        self._builder.begin_while()
        with self._build.run_time_control():
            self._builder.begin_if(self._condition(node.test))
        self._builder.begin_else()
        self._builder.break_loop()
        self._builder.end_if([], [])
        loop = self._loop_body(node)
        endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        return Jump.RETURN if endless and not loop.may_break else None

    def _leave(self, scope: _core.Scope) -> None:
        self._builder.leave(scope)
        self._build.doubt(scope)

    def visit_Break(self, node: ast.Break) -> Jump:
        loop = self._loops[-1]
        if loop.whole is None:
            self._builder.break_loop()
            self._build.doubt(loop)
        elif loop.depth != self._run_time_depth or loop.may_continue:
            self._leave(loop.whole)
        loop.may_break = True
        return Jump.BREAK

    def visit_Continue(self, node: ast.Continue) -> Jump:
        loop = self._loops[-1]
        if loop.trip is None:
            self._builder.continue_loop()
            self._build.doubt(loop)
        elif loop.depth != self._run_time_depth:
            self._leave(loop.trip)
            loop.may_continue = True
        return Jump.CONTINUE

    def _carry_out(self, value: Any) -> Any:
        """Stores `value` in locals that outlive the function's body."""
        if isinstance(value, list | tuple):
            return Locals(map(self._carry_out, value))
        if isinstance(value, _structs.Struct):
            return Record({name: self._carry_out(member) for name, member in value._members.items()}, value._methods)
        shape = _matrix.shape_of(value)
        entries: list[_references.Reference] = []
        for entry in _matrix.entries_for(shape, value):
            entries.append(Local(self._builder.declare_before(self._whole, _scalars.type_of(entry))))
            entries[-1].store(entry)
        return Tensor(shape, entries) if shape else entries[0]

    def visit_Return(self, node: ast.Return) -> Jump:
        self._return_line = node.lineno
        value = None if node.value is None else self.value(node.value)
        if value is not None:
            value = self._conform_result(value)
        skippable = self._left_early or any(loop.may_break or loop.may_continue for loop in self._loops)
        if self._run_time_depth == 0 and not skippable:
            self._result = value
            return Jump.RETURN
        if self._left_early and (value is None) != (not self._early_returns):
            raise TaichiSyntaxError("some return statements give a value and others do not")
        if value is not None:
            self._early_returns.append((self._carry_out(True), self._carry_out(value)))
        self._left_early = True
        self._leave(self._whole)
        return Jump.RETURN
