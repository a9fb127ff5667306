"""A field of structs is a field for each member, so gradients and the tape need to know nothing of structs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from pullback._core import InvalidArgument
from pullback.taichi._base import _state
from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._fields._field import Field, flatten_indices
from pullback.taichi._fields._lists import List, SingleList
from pullback.taichi._values import _dtypes, _matrix, _references, _scalars, _structs
from pullback.taichi._values._structs import Struct

if TYPE_CHECKING:
    from pullback.taichi._fields._layout import SNode


class _LiveMembers(MutableMapping[str, Any]):
    """The members of one element, read from and written to their fields at each use."""

    def __init__(self, fields: Mapping[str, Any], key: Any) -> None:
        self._fields = fields
        # A vector of indices may change later.
        self._key = tuple(key) if isinstance(key, _matrix.Matrix | list) else key

    def __len__(self) -> int:
        return len(self._fields)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __getitem__(self, name: str) -> Any:
        return self._fields[name][self._key]

    def __setitem__(self, name: str, value: Any) -> None:
        self._fields[name][self._key] = value

    def __delitem__(self, name: str) -> NoReturn:
        raise TypeError("a struct has a fixed set of members")


def _whole_shape(array: Any) -> tuple[int, ...]:
    return array.shape + array._storage.element_shape if isinstance(array, Field) else tuple(np.shape(array))


class StructField(SingleList):
    """A field of structs. Each member is an attribute, and a field itself. From Python, an element is a live view."""

    def __init__(self, members: dict[str, Field | StructField], methods: Mapping[str, Any]) -> None:
        # The cached properties below give way to members with their names.
        self.__dict__.update(members)
        self._members = members
        self._methods = methods
        self._name = "a struct field"

    def _leaves(self) -> list[Field]:
        members = self._members.values()
        return [leaf for field in members for leaf in (field._leaves() if isinstance(field, StructField) else [field])]

    def _suggest_name(self, name: str) -> None:
        if self._name != name:
            self._name = name
            for key, member in self._members.items():
                suggest_name(member, f"{name}.{key}")

    def _derivative(self, plane: str) -> StructField:
        members = {
            name: getattr(member, plane)
            for name, member in self._members.items()
            if any(_dtypes.is_float(leaf.dtype._core) for leaf in StructField({name: member}, {})._leaves())
        }
        return StructField(members, self._methods)

    @functools.cached_property
    def grad(self) -> StructField:
        """The gradients of the members that hold floats."""
        return self._derivative("grad")

    @functools.cached_property
    def dual(self) -> StructField:
        """The tangents of the members that hold floats."""
        return self._derivative("dual")

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return self._leaves()[0].shape

    @functools.cached_property
    def snode(self) -> SNode:
        return self._leaves()[0].snode

    @functools.cached_property
    def keys(self) -> list[str]:
        return list(self._members)

    @functools.cached_property
    def field_dict(self) -> dict[str, Field | StructField]:
        """The field of each member, by name."""
        return dict(self._members)

    @functools.cached_property
    def struct_methods(self) -> dict[str, Any]:
        return dict(self._methods)

    def get_member_field(self, key: str) -> Field | StructField:
        return self._members[key]

    def __getattr__(self, name: str) -> NoReturn:
        raise _structs.no_member(name, self.__dict__.get("_members", {}))

    def __repr__(self) -> str:
        return self._name

    def __str__(self) -> str:
        return str(self.to_numpy())

    def __iter__(self) -> NoReturn:
        iter(self._leaves()[0])

    def parent(self, n: int = 1) -> SNode | None:
        """The node that its first member is placed on, or the nth above that member's leaf."""
        return self.snode.parent(n)

    def _reference(self, key: Any) -> Any:
        if found := List.at(self._leaves(), flatten_indices(key)):
            return found
        return _references.Record({name: field._reference(key) for name, field in self._members.items()}, self._methods)

    def __getitem__(self, key: Any) -> Any:
        if _state.current.build is not None:
            return self._reference(key).load()
        # A bad index is refused now rather than at the first use of a member.
        self._leaves()[0][key]
        return Struct._of(_LiveMembers(self._members, key), self._methods)

    def _spread(self, value: Any) -> list[Any]:
        """A value for each leaf, checked and copied, so that a bad member or a live view leaves nothing half done."""
        values = (
            [value] * len(self._members) if _scalars.is_scalar(value) else _structs.members_of(value, self._members)
        )
        spread: list[Any] = []
        for field, member in zip(self._members.values(), values, strict=True):
            if isinstance(field, StructField):
                spread += field._spread(member)
            else:
                shape = field._storage.element_shape
                entries = _scalars.unify(_matrix.entries_for(shape, member))
                spread.append(_matrix.Matrix._of(shape, entries) if shape else entries[0])
        return spread

    def __setitem__(self, key: Any, value: Any) -> None:
        for leaf, member in zip(self._leaves(), self._spread(value), strict=True):
            leaf[key] = member

    def fill(self, val: Any) -> None:
        """Sets every element to the struct `val`. A scalar sets every component of every member."""
        for leaf, member in zip(self._leaves(), self._spread(val), strict=True):
            leaf.fill(member)

    def _sources(self, sources: Any) -> list[Any]:
        found: list[Any] = []
        members = sources._members if isinstance(sources, StructField) else sources
        names = members.dtype.names if isinstance(members, np.ndarray) else members
        if isinstance(names, Mapping | tuple) and all(name in names for name in self._members):
            # A record array will do, and so will a source with further members.
            members = {name: members[name] for name in self._members}
        for field, source in zip(self._members.values(), _structs.members_of(members, self._members), strict=True):
            found += field._sources(source) if isinstance(field, StructField) else [source]
        return found

    def _copy_in(self, method: str, sources: Any) -> None:
        pairs = list(zip(self._leaves(), self._sources(sources), strict=True))
        # All shapes first, so that a refused copy changes nothing.
        for leaf, source in pairs:
            shape, needed = _whole_shape(source), _whole_shape(leaf)
            if needed not in (shape, (*shape, 1)) and shape != leaf._shape_with_columns():
                raise InvalidArgument(f"{method}: the source has shape {shape} but {leaf!r} needs {needed}")
            if is_tensor(source) or (isinstance(source, np.ndarray) and source.dtype.kind in "iuf"):
                leaf._require_range(f"{method}: the source", source)
        for leaf, source in pairs:
            getattr(leaf, method)(source)

    def from_numpy(self, array_dict: Mapping[str, Any]) -> None:
        """Copies from a dict like the one that `to_numpy` gives."""
        self._copy_in("from_numpy", array_dict)

    def from_torch(self, array_dict: Mapping[str, Any]) -> None:
        """Copies from a dict like the one that `to_torch` gives."""
        self._copy_in("from_torch", array_dict)

    def copy_from(self, other: StructField) -> None:
        """Copies from a field with the same members and shape."""
        self._copy_in("copy_from", other)

    def to_numpy(self) -> dict[str, Any]:
        """A copy of each member, by name."""
        return {name: field.to_numpy() for name, field in self._members.items()}

    def to_torch(self, device: Any = None) -> dict[str, Any]:
        """A copy of each member, by name."""
        return {name: field.to_torch(device=device) for name, field in self._members.items()}


FIELDS = (Field, StructField)


def suggest_name(field: Field | StructField, name: str) -> None:
    if isinstance(field, StructField):
        field._suggest_name(name)
    else:
        field._storage.suggest_name(name)
