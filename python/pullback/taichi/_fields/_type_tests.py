"""`ti.Field`, which programs use to tell fields from ndarrays."""

from pullback.taichi._fields import _field
from pullback.taichi._fields._ndarray import Ndarray
from pullback.taichi._fields._struct_field import FIELDS


class _AsInTaichi(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, FIELDS) and not isinstance(value, Ndarray)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, FIELDS)


class Field(_field.Field, metaclass=_AsInTaichi):
    """A field of scalars, vectors, matrices or structs. An ndarray is not one, though it has the same methods."""
