"""How fields, values and types are pickled and copied.

Each becomes a call of `rebuild` on a *record*: a dict with a `format`, a `kind` and the named parts of that kind. A
part may be another such object, and pickle itself keeps those shared. This is a stored format, so later versions must
go on reading it, and it names nothing that is private.
"""

from __future__ import annotations

import copyreg
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback._core import BoundKernel, Error, InvalidArgument, NodeKind, Plane
from pullback.taichi._base import _state
from pullback.taichi._custom_gradients import CustomGradient
from pullback.taichi._devices import Arch
from pullback.taichi._fields import _copies, _layout, _storage
from pullback.taichi._fields._creation import Layout
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._layout import Axis, FieldsBuilder, SNode
from pullback.taichi._fields._ndarray import Ndarray
from pullback.taichi._fields._sparse_elements import Cells
from pullback.taichi._fields._struct_field import StructField
from pullback.taichi._kernels._func import Func
from pullback.taichi._kernels._kernel import Kernel
from pullback.taichi._values import _dtypes, _scalars, _structs
from pullback.taichi._values._annotations import MatrixType, Methods, StructType
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._structs import Struct

__all__ = ["rebuild"]

_FORMAT = "pullback-field/1"
_Record = dict[str, Any]
# What `__reduce__` gives: a global's name, or a function and its arguments.
_Reduced = str | tuple[Callable[..., Any], tuple[Any, ...]]
_T = typing.TypeVar("_T")

_READERS: dict[str, Callable[[_Record], Any]] = {}
# Each of these is compared by identity.
_CONSTANTS: dict[str, object] = {
    "root": _layout.root,
    "Arch.cpu": Arch.cpu,
    "default_up": _dtypes.Default.unsigned,
    **{str(dtype): dtype for dtype in _dtypes.BY_NUMPY.values()},
    **{f"{kind.__name__}.{name}": each for kind in (Arch, Layout) for name, each in kind.__members__.items()},
}


def rebuild(record: dict[str, Any]) -> Any:
    """The field, value or type that a record in a pickle describes. `pickle` and `copy` call this."""
    found = record.get("format") if isinstance(record, dict) else None
    if found != _FORMAT:
        raise InvalidArgument(
            f"the pickle has the format {found!r} but this Pullback reads {_FORMAT!r}; it is damaged, or needs a later "
            "version"
        )
    kind = str(record.get("kind"))
    if kind not in _READERS:
        raise InvalidArgument(f"the pickle holds a {kind!r}, which is unknown; it is damaged, or needs a later version")
    try:
        return _READERS[kind](record)
    except (LookupError, TypeError, ValueError, AttributeError) as cause:
        if isinstance(cause, Error) and not isinstance(cause, InvalidArgument):
            raise
        problem = f"it has no {cause}" if isinstance(cause, KeyError) else str(cause)
        raise InvalidArgument(f"the pickled {kind} is damaged: {problem}") from None


def _record(kind: str, **parts: Any) -> _Reduced:
    return rebuild, ({"format": _FORMAT, "kind": kind, **parts},)


def _writes(*bases: type) -> Callable[[Callable[[_T], _Reduced]], Callable[[_T], _Reduced]]:
    def register(writer: Callable[[_T], _Reduced]) -> Callable[[_T], _Reduced]:
        for base in bases:
            copyreg.pickle(base, writer)
            _writes(*base.__subclasses__())(writer)
        return writer

    return register


def _reads(kind: str) -> Callable[[Callable[[_Record], _T]], Callable[[_Record], _T]]:
    return lambda reader: _READERS.setdefault(kind, reader)


def _part(record: _Record, key: str, *kinds: type) -> Any:
    if not isinstance(record[key], kinds):
        raise TypeError(f"its {key} is {_scalars.describe(record[key])}")
    return record[key]


@_writes(_dtypes.DataType, _dtypes.Default, Arch, Layout)
def _write_constant(value: object) -> _Reduced:
    return _record("constant", name=next(name for name, other in _CONSTANTS.items() if other is value))


@_reads("constant")
def _read_constant(record: _Record) -> object:
    if record["name"] not in _CONSTANTS:
        raise ValueError(f"there is no {record['name']!r}")
    return _CONSTANTS[record["name"]]


@_writes(MatrixType)
def _write_matrix_type(kind: MatrixType) -> _Reduced:
    dtype = kind._dtype.__name__ if isinstance(kind._dtype, type) else kind._dtype
    return _record("matrix type", shape=kind._shape, dtype=dtype)


@_reads("matrix type")
def _read_matrix_type(record: _Record) -> MatrixType:
    dtype = {"float": float, "int": int, "bool": bool}.get(record["dtype"], record["dtype"])
    return MatrixType._of(record["shape"], dtype)


@_writes(StructType)
def _write_struct_type(kind: StructType) -> _Reduced:
    """A dataclass goes by name, as a class does, unless its members say all."""
    if kind._is_named and (kind.methods or kind._defaults):
        return str(vars(kind)["__qualname__"])
    return _record("struct type", members=kind.members, methods=dict(kind.methods))


@_reads("struct type")
def _read_struct_type(record: _Record) -> StructType:
    return StructType(record["members"], record["methods"])


@_writes(Methods)
def _write_methods(methods: Methods) -> _Reduced:
    return _record("methods", of=methods.owner if methods else None)


@_reads("methods")
def _read_methods(record: _Record) -> dict[str, Any]:
    return {} if record["of"] is None else _part(record, "of", StructType).methods


@_writes(Matrix)
def _write_matrix(matrix: Matrix) -> _Reduced:
    """A copy has entries of its own, also that of a live view."""
    dtype = None if matrix._numpy is None else _dtypes.BY_NUMPY[np.dtype(matrix._numpy)]
    return _record("matrix", shape=matrix._shape, entries=list(matrix._entries), dtype=dtype)


@_reads("matrix")
def _read_matrix(record: _Record) -> Matrix:
    kind, entries = MatrixType._of(record["shape"], record["dtype"] or float), list(record["entries"])
    if len(entries) != kind.n * kind.m or not all(map(_scalars.is_scalar, entries)):
        raise ValueError(f"its entries are {_scalars.describe(entries)} but its shape is {record['shape']}")
    return Matrix._of(kind._shape, entries, record["dtype"] and kind.dtype._numpy)


@_writes(Struct)
def _write_struct(struct: Struct) -> _Reduced:
    """As for a matrix."""
    own = _structs.shaped_like(struct, _structs.scalars_in(struct))
    return _record("struct", members=own._members, methods=own._methods)


@_reads("struct")
def _read_struct(record: _Record) -> Struct:
    return Struct._of(_part(record, "members", dict), _part(record, "methods", dict))


@_writes(Axis)
def _write_axis(axis: Axis) -> _Reduced:
    return _record("axis", number=axis.number)


@_reads("axis")
def _read_axis(record: _Record) -> Axis:
    return _layout.axes(record["number"])[0]


@_writes(SNode)
def _write_node(node: SNode) -> _Reduced:
    if node is _layout.root:
        return _write_constant(node)
    if isinstance(node, FieldsBuilder):
        return _record("tree", finalized=node.finalized)
    assert node._parent is not None
    axes, lengths = [axis for axis, _ in node._own_levels()], [length for _, length in node._own_levels()]
    parts: _Record = {"parent": node._parent, "type": node._kind.name, "axes": axes, "lengths": lengths}
    if node._gate is node:
        parts |= {"chunk": node._chunk, "active cells": _copies.sealed(_activity_of(node).to_bytes())}
    return _record("node", **parts)


def _activity_of(node: SNode) -> Cells:
    activity = node._core_node().activity
    assert activity is not None
    return Cells(_state.context().runtime, activity, Plane.primal)


@_reads("tree")
def _read_tree(record: _Record) -> FieldsBuilder:
    tree = FieldsBuilder()
    tree.finalized = _part(record, "finalized", bool)
    return tree


@_reads("node")
def _read_node(record: _Record) -> SNode:
    if record["type"] not in NodeKind.__members__:
        raise ValueError(f"its type is {record['type']!r}")
    axes, lengths = (_layout.integers(key, record[key]) for key in ("axes", "lengths"))
    levels = list(zip(axes, lengths, strict=True))
    node = SNode(_part(record, "parent", SNode), levels, NodeKind[record["type"]], record.get("chunk", 0))
    if node._gate is node:
        _activity_of(node).from_bytes(_copies.unsealed(record, "active cells"))
    return node


@_writes(_copies.Original)
def _write_contents(contents: _copies.Original) -> _Reduced:
    return _record("contents", **contents.to_record())


_reads("contents")(_copies.Saved.from_record)


@_writes(_storage.Storage)
def _write_storage(storage: _storage.Storage) -> _Reduced:
    element = MatrixType._of(storage.element_shape, storage.dtype) if storage.element_shape else storage.dtype
    return _record(
        "storage",
        name=storage.name if storage.is_named else "",
        element=element,
        needs_grad=storage.needs_grad,
        node=storage.node,
        shape=storage.shape,
        offset=storage.offset,
        contents=None if storage.shape is None else _copies.Original(storage),
    )


@_reads("storage")
def _read_storage(record: _Record) -> _copies.Copy:
    storage = _storage.declare(record["element"], record["name"], record["needs_grad"])
    if record["shape"] is None:
        return _copies.Copy(storage, None)
    contents = _part(record, "contents", _copies.Original, _copies.Saved)
    shape = _layout.integers("shape", record["shape"])
    offset = _layout.integers("offset", record["offset"], len(shape))
    if (node := record["node"]) is None or node._gate is None:
        contents.require_fit(storage, shape)
    if node is None:
        storage.allocate(shape, offset)
    elif node.shape != shape:
        raise ValueError(f"its shape is {shape} but that of its node is {node.shape}")
    else:
        storage.place(node, offset)
        node._note(storage)
    return _copies.Copy(storage, contents)


@_writes(Field)
def _write_field(field: Field) -> _Reduced:
    return _record(
        "ndarray" if isinstance(field, Ndarray) else "field",
        storage=field._storage.whole,
        plane=next(key for key, plane in _copies.PLANES.items() if plane is field._plane),
        component=None if field._storage.component < 0 else field._storage.component,
    )


@_reads("field")
@_reads("ndarray")
def _read_field(record: _Record) -> Field:
    copy: _copies.Copy = _part(record, "storage", _copies.Copy)
    plane: Plane = _copies.PLANES[record["plane"]]
    return copy.part(plane, -1 if record["component"] is None else record["component"], record["kind"] == "ndarray")


@_writes(StructField)
def _write_struct_field(field: StructField) -> _Reduced:
    return _record("struct field", members=field._members, methods=field._methods)


@_reads("struct field")
def _read_struct_field(record: _Record) -> StructField:
    members = _part(record, "members", dict)
    return StructField({name: _part(members, name, Field, StructField) for name in members}, record["methods"])


@_writes(Kernel, BoundKernel, Func, CustomGradient)
def _write_function(function: Any) -> _Reduced:
    """A function goes by name, as in Python. A method goes with its object, so that a copy's works on the copy."""
    if isinstance(function, BoundKernel):
        unbound, owner, is_reverse = function._parts
    elif isinstance(function, Kernel) or function._unbound is None:
        return str(function.__qualname__)
    else:
        (owner,) = function._bound if isinstance(function, Func) else function._owner
        unbound, is_reverse = function._unbound, False
    return _record("method", function=unbound, owner=owner, is_reverse=is_reverse)


@_reads("method")
def _read_method(record: _Record) -> Any:
    function = _part(record, "function", Kernel, Func, CustomGradient).__get__(record["owner"])
    return function.grad if record["is_reverse"] else function
