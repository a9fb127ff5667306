"""Argument packs: several arguments of a kernel under one name. The kernel takes them apart again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from pullback.taichi._base._out_of_scope import Refused
from pullback.taichi._values import _structs
from pullback.taichi._values._annotations import NdarrayType, is_value_type
from pullback.taichi._values._structs import Struct


class ArgPack(Struct):
    """As a struct, but its members may be arrays."""

    __slots__ = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._members:
            raise _structs.no_member(name, self._members)
        self._members[name] = value

    __setitem__ = __setattr__


class ArgPackType:
    """Annotates an argument pack. Calling it makes one, from all its members by position or by name."""

    def __init__(self, **members: Any) -> None:
        for name, member in members.items():
            if not is_value_type(member) and not isinstance(member, NdarrayType | ArgPackType | Refused):
                raise TypeError(f"member {name} has the type {member!r} but must be a value, an array or a pack")
        self.members: Mapping[str, Any] = members

    def __call__(self, /, *args: Any, **kwargs: Any) -> ArgPack:
        given = dict(zip(self.members, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs) or given.keys() != self.members.keys():
            raise TypeError(
                f"the pack needs one value for each of {', '.join(self.members)} but got {', '.join(given)}"
            )
        pack = ArgPack()
        pack._members.update({name: given[name] for name in self.members})
        return pack


def spread_annotation(name: str, annotation: Any) -> Iterator[tuple[str, Any]]:
    """The name and the annotation of each plain argument that this one stands for."""
    if not isinstance(annotation, ArgPackType):
        yield name, annotation
        return
    for key, member in annotation.members.items():
        yield from spread_annotation(f"{name}.{key}", member)


def spread_value(annotation: Any, value: Any) -> Iterator[Any]:
    """Their values."""
    if not isinstance(annotation, ArgPackType):
        yield value
        return
    for member, part in zip(annotation.members.values(), _structs.members_of(value, annotation.members), strict=True):
        yield from spread_value(member, part)


def gather(name: str, annotation: Any, arguments: Mapping[str, Any]) -> Any:
    """Undoes both."""
    if not isinstance(annotation, ArgPackType):
        return arguments[name]
    return annotation(**{key: gather(f"{name}.{key}", member, arguments) for key, member in annotation.members.items()})
