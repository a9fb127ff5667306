"""Where the source binds a name or an attribute, and to what."""

from __future__ import annotations

import ast
import dataclasses
import functools

from pullback.taichi._tracking import _sites
from pullback.taichi._tracking._sites import Source

_REFLECTION = ("setattr", "vars", "__dict__")


@dataclasses.dataclass(frozen=True)
class Uses:
    """Of a name or a chain of attributes, in some region of the source."""

    mentions: list[ast.expr]
    bindings: list[ast.AST]


@functools.lru_cache(maxsize=4096)
def uses_of(region: ast.AST, text: str) -> Uses:
    mentions = _sites.mentions(region, text)
    bindings: list[ast.AST] = [each for each in mentions if isinstance(getattr(each, "ctx", None), ast.Store)]
    # A pattern, an import or a definition binds a name without a mention of it.
    bindings += (
        each
        for each in ast.walk(region)
        if text in (getattr(each, key, None) for key in ("name", "asname", "rest")) and each is not region
    )
    return Uses(mentions, bindings)


def bound_to(source: Source, target: ast.AST) -> tuple[ast.expr | None, bool]:
    """The expression that a target gets its value from, if any, and whether it gets only a part of that."""
    user = source.parents[target]
    if isinstance(user, ast.Tuple | ast.List):
        value, is_part = bound_to(source, user)
        if isinstance(value, ast.Tuple) and not is_part and len(value.elts) == len(user.elts):
            if ast.Starred not in map(type, value.elts):
                return next(each for part, each in zip(user.elts, value.elts, strict=True) if part is target), False
        return value, True
    if isinstance(user, ast.For | ast.comprehension) and target is user.target:
        return user.iter, True
    return user.value if isinstance(user, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr) else None, False


@functools.lru_cache(maxsize=4096)
def blocks_around(place: _sites.Place) -> list[ast.With]:
    """In its own function, outermost first."""
    blocks = [each for each in place.source.ancestors(place.node) if isinstance(each, ast.With)]
    return [each for each in reversed(blocks) if place.source.scope_of(each) is place.scope]


@functools.lru_cache(maxsize=4096)
def is_declared_global(source: Source, name: str) -> bool:
    """Then any function may have set it."""
    return any(isinstance(each, ast.Global) and name in each.names for each in source.parents)


@functools.lru_cache(maxsize=32)
def sets_by_name(source: Source) -> bool:
    """Whether it may set attributes that it does not spell out, other than to fill a new object."""
    uses = (each for each in source.parents if (_sites.spell(each) or "").rpartition(".")[2] in _REFLECTION)
    return any(getattr(source.scope_of(each), "name", "") != "__init__" for each in uses)
