"""Struct values, and walks over nests of structs, tuples and matrices."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from pullback.taichi._values import _matrix, _shapes
from pullback.taichi._values._matrix import SEQUENCES, Matrix

if TYPE_CHECKING:
    from pullback.taichi._fields._struct_field import StructField


def bind_method(methods: Mapping[str, Any], name: str, instance: object) -> Any:
    """Looks a name up as Python does in a class."""
    found = methods[name]
    return found.__get__(instance, Struct) if hasattr(type(found), "__get__") else found


def no_member(name: object, members: Mapping[str, Any]) -> AttributeError:
    return AttributeError(f"the struct has no member {name!r}; it has {', '.join(members)}")


def _as_member(value: Any) -> Any:
    return Struct(value) if isinstance(value, dict) else _matrix.as_tensor(value)


class Struct:
    """Named scalars, vectors, matrices and structs, from a dict or from keywords."""

    __slots__ = ("_members", "_methods")
    _members: MutableMapping[str, Any]
    _methods: Mapping[str, Any]

    def __init__(self, members: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        if members is not None and not isinstance(members, Mapping):
            raise TypeError(f"a struct is made from a dict or from keywords, not {members!r}")
        given = {**(members or {}), **named}
        object.__setattr__(self, "_members", {name: _as_member(value) for name, value in given.items()})
        object.__setattr__(self, "_methods", {})

    @staticmethod
    def _of(members: MutableMapping[str, Any], methods: Mapping[str, Any]) -> Struct:
        struct = object.__new__(Struct)
        object.__setattr__(struct, "_members", members)
        object.__setattr__(struct, "_methods", methods)
        return struct

    @staticmethod
    def field(
        members: Mapping[str, Any],
        methods: Mapping[str, Any] | None = None,
        shape: Any = None,
        name: str = "",
        *others: Any,
        **options: Any,
    ) -> StructField:
        """A field of structs, from a dict of member types. The other arguments are those of `ti.field`."""
        # Imported late, since types and fields are built on structs.
        from pullback.taichi._values._annotations import StructType

        order = options.pop("order", None)
        made: StructField = StructType(members, methods or {}).field(shape, order, name, *others, **options)
        return made

    def __getattribute__(self, name: str) -> Any:
        # The user's names come first, since a member may well be called `items` or `field`.
        members = object.__getattribute__(self, "_members")
        if name in members:
            return members[name]
        methods = object.__getattribute__(self, "_methods")
        return bind_method(methods, name, self) if name in methods else object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        raise no_member(name, self._members)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._members:
            raise no_member(name, self._members)
        self._members[name] = _as_member(value)

    def __getitem__(self, name: str) -> Any:
        return self._members[name]

    __setitem__ = __setattr__

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members.values())

    def __repr__(self) -> str:
        return str(Struct.to_dict(self))

    @property
    def keys(self) -> list[str]:
        return list(self._members)

    @property
    def entries(self) -> dict[str, Any]:
        return dict(self._members)

    @property
    def items(self) -> ItemsView[str, Any]:
        return self._members.items()

    @property
    def methods(self) -> dict[str, Any]:
        return dict(self._methods)

    def to_dict(self) -> dict[str, Any]:
        """The members as numbers, lists and dicts."""

        def plain(value: Any) -> Any:
            if isinstance(value, Struct):
                return Struct.to_dict(value)
            return value.to_list() if isinstance(value, Matrix) else value

        return {name: plain(value) for name, value in self._members.items()}


def members_of(value: Any, names: Mapping[str, Any]) -> list[Any]:
    """The members of a struct or a dict, which must have just these names, in their order."""
    members = value._members if isinstance(value, Struct) else value
    if not isinstance(members, Mapping) or members.keys() != names.keys():
        raise TypeError(f"expected a struct of {', '.join(names)} but got {_describe(value)}")
    return [members[name] for name in names]


def _describe(value: Any) -> str:
    if isinstance(value, Struct | dict):
        return f"a struct of {', '.join(map(str, value._members if isinstance(value, Struct) else value))}"
    if isinstance(value, SEQUENCES):
        return f"{len(value)} values"
    return _shapes.describe_shape(_matrix.shape_of(value))


def scalars_in(value: Any) -> Iterator[Any]:
    if isinstance(value, Matrix):
        yield from value._entries
    elif isinstance(value, tuple | list | Struct):
        for member in value:
            yield from scalars_in(member)
    else:
        yield value


def shaped_like(model: Any, scalars: Iterator[Any]) -> Any:
    """Undoes `scalars_in`."""
    if isinstance(model, Matrix):
        return Matrix._of(model._shape, [next(scalars) for _ in model._entries], model._numpy)
    if isinstance(model, Struct):
        members = {name: shaped_like(member, scalars) for name, member in model._members.items()}
        return Struct._of(members, model._methods)
    if isinstance(model, tuple | list):
        return tuple(shaped_like(member, scalars) for member in model)
    return next(scalars)


def merge(function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    """Applies `function` to each pair of scalars in two alternatives."""
    sides = first, second
    if isinstance(first, Struct) or isinstance(second, Struct):
        model = first if isinstance(first, Struct) else second
        triples = zip(model._members, *(members_of(side, model._members) for side in sides), strict=True)
        return Struct._of({name: merge(function, a, b) for name, a, b in triples}, model._methods)
    if isinstance(first, Matrix) and not isinstance(second, SEQUENCES):
        others = _matrix.entries_for(first._shape, second)
        return Matrix._of(first._shape, list(map(function, first._entries, others)))
    if isinstance(second, Matrix) and not isinstance(first, SEQUENCES):
        return Matrix._of(second._shape, [function(first, entry) for entry in second._entries])
    nested = [isinstance(side, (*SEQUENCES, Matrix)) for side in sides]
    if not any(nested):
        return function(first, second)
    if not all(nested) or len(first) != len(second):
        raise ValueError(f"one alternative is {_describe(first)} but the other is {_describe(second)}")
    members = tuple(merge(function, a, b) for a, b in zip(first, second, strict=True))
    return Matrix(members) if any(isinstance(side, Matrix) for side in sides) else members
