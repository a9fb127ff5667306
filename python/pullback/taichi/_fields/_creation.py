"""`ti.field`, which all other ways to make a field go through."""

from __future__ import annotations

import enum
from typing import Any

from pullback._core import InvalidArgument
from pullback.taichi._fields._field import MatrixField, ScalarField
from pullback.taichi._fields._layout import SNode, integers, root
from pullback.taichi._fields._storage import declare
from pullback.taichi._fields._struct_field import StructField
from pullback.taichi._values import _dtypes
from pullback.taichi._values._annotations import StructType, split_element_type


class Layout(enum.Enum):
    """Accepted and ignored: each component of a field always has a plane of its own."""

    AOS = enum.auto()
    SOA = enum.auto()


def _node_for(shape: tuple[int, ...], order: str | None) -> SNode:
    letters = "".join(chr(ord("i") + axis) for axis in range(len(shape)))
    if order is not None and (not isinstance(order, str) or sorted(order) != list(letters)):
        raise InvalidArgument(f"order is {order!r} but must have each letter of {letters!r} once, for shape {shape}")
    numbers = [letters.index(letter) for letter in order or letters]
    return SNode(root, [(number, shape[number]) for number in numbers])


def field(
    dtype: object,
    shape: Any = None,
    order: str | None = None,
    name: str = "",
    offset: Any = None,
    needs_grad: bool | None = None,
    needs_dual: bool = False,
    layout: Layout = Layout.AOS,
) -> Any:
    """A field of zeros. Without `shape` it must be placed with `ti.root` before use.

    dtype: a scalar, vector, matrix or struct type.
    order: the axes from the outermost in memory to the innermost, such as "ji".
    name: what messages call it. The default is the name that the first kernel uses.
    offset: the first index of each axis.
    needs_grad, needs_dual: either gives it both `.grad` and `.dual`. With needs_grad=False, gradients stop at it. If
        that is left out, it is an error for a loss to depend on it through a chain of gradients.
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"layout is {layout!r} but must be ti.Layout.AOS or ti.Layout.SOA")
    if isinstance(dtype, StructType):
        if not dtype.members:
            raise TypeError("a field needs a struct type with at least one member")
        members = {}
        for key, member in dtype.members.items():
            may_have_gradient = isinstance(member, StructType) or _dtypes.is_float(split_element_type(member)[1]._core)
            wanted = may_have_gradient and (needs_dual or needs_grad)
            members[key] = field(member, shape, order, name and f"{name}.{key}", offset, wanted)
        return StructField(members, dtype.methods)
    storage = declare(dtype, name, needs_dual or needs_grad)
    made = (MatrixField if storage.element_shape else ScalarField)(storage)
    if shape is not None:
        _node_for(integers("shape", shape), order).place(made, offset=offset)
    elif offset is not None or order is not None:
        raise InvalidArgument(
            "offset is given without shape; pass it to place() instead"
            if order is None
            else "order is given without shape; nest dense nodes in that order instead"
        )
    return made
