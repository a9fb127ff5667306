"""What a kernel can assign to: locals and field elements, and vectors and matrices of them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._base._errors import TaichiSyntaxError, unsupported
from pullback.taichi._base._state import builder
from pullback.taichi._values import _dtypes, _matrix, _scalars, _shapes, _structs
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._scalars import Expr, lower
from pullback.taichi._values._structs import Struct


class Reference:
    # Not an abstract base class, whose `isinstance` is several times slower.
    def load(self) -> Any:
        raise NotImplementedError

    def store(self, value: Any) -> None:
        raise NotImplementedError

    def update(self, op: str, value: Any) -> Any:
        """Applies `op` in place, atomically if the target is shared, and gives the old value."""
        raise NotImplementedError


def scalar_for(value: Any, target: _core.Type) -> _core.Value:
    scalar = lower(value if isinstance(value, Expr) else _matrix.entries_for((), value)[0])
    if not _dtypes.is_float(target) and _dtypes.is_float(scalar.type):
        _state.build().warn(
            f"a value of type {scalar.type.name} is stored as {target.name}, which drops its fraction and its "
            "gradient; write int(...) if that is meant, or else start a local as 0.0 rather than 0"
        )
    return scalar


class Local(Reference):
    def __init__(self, variable: _core.Variable) -> None:
        self.variable = variable

    def load(self) -> Expr:
        return Expr(builder().get(self.variable))

    def store(self, value: Any) -> None:
        builder().set(self.variable, scalar_for(value, self.variable.type))

    def update(self, op: str, value: Any) -> Expr:
        return Expr(builder().update_variable(op, self.variable, scalar_for(value, self.variable.type)))


@dataclasses.dataclass
class Element(Reference):
    place: _core.Place
    indices: list[_core.Value]
    type: _core.Type
    # Why it cannot be written, if it cannot.
    refusal: str = ""

    def _operand(self, value: Any) -> _core.Value:
        if self.refusal:
            raise TypeError(self.refusal)
        return self._typed(scalar_for(value, self.type))

    def _typed(self, value: _core.Value) -> _core.Value:
        """The memory behind an f16 may be wider."""
        return builder().cast(value, self.type) if self.type is _core.Type.f16 else value

    def load(self) -> Expr:
        return Expr(self._typed(builder().load(self.place, self.indices)))

    def store(self, value: Any) -> None:
        builder().store(self.place, self.indices, self._operand(value))

    def update(self, op: str, value: Any) -> Expr:
        return Expr(self._typed(builder().update_element(op, self.place, self.indices, self._operand(value))))


class Stopped(Element):
    """An element that derivatives do not leave."""

    def load(self) -> Expr:
        return Expr(builder().detach(super().load().value))


class Constant(Stopped):
    """An element that derivatives neither leave nor enter."""

    def _operand(self, value: Any) -> _core.Value:
        return builder().detach(super()._operand(value))


@dataclasses.dataclass
class Choice(Reference):
    """The entry of a vector that a run-time position picks. If it picks none, it reads zero and ignores writes."""

    position: Expr
    entries: Sequence[Any]

    def _on_chosen(self, action: Callable[[Any], Any]) -> Expr:
        result = builder().constant(_core.Type.u1, 0)
        for k, entry in enumerate(self.entries):
            builder().begin_if(lower(_scalars.binary("eq", self.position, k)))
            outcome = action(entry)
            (result,) = builder().end_if([result if outcome is None else lower(outcome)], [result])
        return Expr(result)

    def load(self) -> Expr:
        return self._on_chosen(load)

    def store(self, value: Any) -> None:
        builder().use_position(self.position.value)
        self._on_chosen(lambda entry: require_reference(entry).store(value))

    def update(self, op: str, value: Any) -> Expr:
        builder().use_position(self.position.value)
        return self._on_chosen(lambda entry: require_reference(entry).update(op, value))


@dataclasses.dataclass
class Tensor(Reference):
    shape: tuple[int, ...]
    entries: list[Reference]

    def load(self) -> Matrix:
        return Matrix._of(self.shape, [entry.load() for entry in self.entries])

    def store(self, value: Any) -> None:
        for entry, scalar in zip(self.entries, _matrix.entries_for(self.shape, value), strict=True):
            entry.store(scalar)

    def update(self, op: str, value: Any) -> Matrix:
        pairs = zip(self.entries, _matrix.entries_for(self.shape, value), strict=True)
        return Matrix._of(self.shape, [entry.update(op, scalar) for entry, scalar in pairs])


class Table:
    """Something other than a field whose entries a kernel can name."""

    def _reference(self, key: Any) -> Reference:
        raise NotImplementedError


class Inlined:
    """A callable whose arguments arrive unloaded, so that it can take some by reference."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        raise NotImplementedError

    def _inline(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _takes_reference(self, parameter: int | str) -> bool:
        raise NotImplementedError


@dataclasses.dataclass
class Record(Reference):
    """A struct of places. Without methods, a dict of them."""

    members: dict[Any, Any]
    methods: Mapping[str, Any] | None

    def load(self) -> Any:
        values = {name: load(member) for name, member in self.members.items()}
        return values if self.methods is None else Struct._of(values, self.methods)

    def store(self, value: Any) -> None:
        for member, new in zip(self.members.values(), _structs.members_of(value, self.members), strict=True):
            store(member, new)

    def update(self, op: str, value: Any) -> NoReturn:
        raise TypeError("a struct has no arithmetic; update its members one by one")

    def attribute(self, name: str) -> Any:
        if self.methods is not None and name in self.members:
            return self.members[name]
        method = (self.methods or {}).get(name)
        # A func gets the places, so that it can assign to `self`.
        return method.__get__(self) if isinstance(method, Inlined) else getattr(self.load(), name)


def _checked_position(shape: tuple[int, ...], key: Any) -> Expr:
    """As `flat_index`, with each index held to its own axis."""
    position = builder().constant(_core.Type.i32, 0)
    for axis, index in enumerate(key if isinstance(key, tuple) else (key,)):
        what = (f"axis {axis} of " if len(shape) > 1 else "") + _shapes.describe_shape(shape)
        position = builder().entry_position(position, lower(index), shape[axis], math.prod(shape[axis + 1 :]), what)
    return Expr(position)


def entry_of(tensor: Tensor | Matrix, key: Any) -> Any:
    shape, entries = (tensor.shape, tensor.entries) if isinstance(tensor, Tensor) else (tensor._shape, tensor._entries)
    if sliced := _shapes.slice_keys(shape, key):
        picked = [entry_of(tensor, part) for part in sliced[1]]
        return Tensor(sliced[0], picked) if isinstance(tensor, Tensor) else Matrix._of(sliced[0], load(Locals(picked)))
    position = _shapes.flat_index(shape, key)
    return Choice(_checked_position(shape, key), entries) if isinstance(position, Expr) else entries[position]


def require_reference(target: object) -> Reference:
    if not isinstance(target, Reference):
        raise TypeError(
            f"cannot assign to {_scalars.describe(target)}: only locals and field elements can change in a kernel, "
            "not its arguments, static values or Python's own variables; copy it to a new local"
        )
    return target


class Locals(list[Any]):
    """A list or tuple that a kernel has bound to a name. Its members are locals, and its length is static."""

    def __init__(self, members: Iterable[Any]) -> None:
        super().__init__(members)
        self._doubts = _state.build().doubts

    def __repr__(self) -> str:
        return f"a list of {len(self)}"

    def _grow(self, values: Iterable[Any]) -> None:
        if _state.build().doubts != self._doubts:
            raise TaichiSyntaxError(
                "a list's length is fixed while the kernel compiles, so it cannot grow under a run-time branch, loop "
                "or jump; use a vector and a count"
            )
        self.extend(map(declare, values))

    def attribute(self, name: str) -> Any:
        if name not in ("append", "extend"):
            unsupported(f"list.{name} in a kernel", "lists have append and extend, and ti.Vector([...]) has the rest")
        return self._grow if name == "extend" else lambda value: self._grow([value])


def load(value: Any) -> Any:
    if isinstance(value, Reference):
        return value.load()
    return [load(member) for member in value] if isinstance(value, Locals) else value


def store(target: Any, value: Any) -> None:
    if not isinstance(target, Locals):
        return require_reference(target).store(value)
    if not isinstance(value, (*_matrix.SEQUENCES, Matrix)) or len(value) != len(target):
        raise ValueError(f"cannot assign {_scalars.describe(value)} to a list of {len(target)}")
    for member, new in zip(target, value, strict=True):
        store(member, new)
    return None


def declare(value: Any) -> Any:
    """New locals that start as `value`. What has no run-time form, such as a field, is only given a name."""
    if _scalars.is_scalar(value):
        return Local(builder().declare(lower(value)))
    if isinstance(value, Matrix):
        return Tensor(value._shape, [declare(entry) for entry in _scalars.unify(value._entries)])
    if isinstance(value, Struct):
        return Record({name: declare(member) for name, member in value._members.items()}, value._methods)
    if type(value) is dict:
        return Record({key: declare(member) for key, member in value.items()}, None)
    if isinstance(value, np.ndarray):
        return declare(_matrix.as_tensor(value))
    # A named tuple keeps its attributes.
    return Locals(map(declare, value)) if type(value) in (list, tuple) else value
