"""`print` and `assert` in a kernel. A message is built while compiling, with holes for its run-time values."""

from __future__ import annotations

import dataclasses
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pullback import _core
from pullback.taichi._base import _lengths, _state
from pullback.taichi._fields._struct_field import FIELDS
from pullback.taichi._values import _dtypes, _scalars
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._scalars import Expr
from pullback.taichi._values._structs import Struct

_PERCENT_FIELD = re.compile(r"%(?:\((?P<key>[^)]*)\))?(?P<flags>[-+ #0]*)(?P<size>\d*(?:\.\d+)?)l*(?P<kind>.?)", re.S)
# The specifications that mean the same to Python and to a kernel.
_COMMON_SPEC = re.compile(r"([<>^]?[+ ]?([1-9]\d*)?|[+ ]?0\d+)(?P<kind>d?|(\.\d+)?[ef])")


@dataclasses.dataclass
class Text:
    """Strings, and pairs of a scalar and its format specification."""

    parts: list[str | tuple[Any, str]]

    def __add__(self, other: object) -> Text:
        return join([self, other])

    def __radd__(self, other: object) -> Text:
        return join([other, self])

    def __repr__(self) -> str:
        return "a text with run-time values, which only print and assert can use"


def holds_run_time_value(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list, Matrix, Struct)):
        return any(map(holds_run_time_value, value))
    return isinstance(value, (Expr, Text))


def join(values: Iterable[Any], separator: str = "", spec: str = "") -> Text:
    parts: list[str | tuple[Any, str]] = []
    for value in values:
        parts += [separator, *formatted(value, spec).parts]
    return Text(parts[1:])


def formatted(value: Any, spec: str = "") -> Text:
    """The specification applies to each scalar in `value`."""
    if isinstance(value, Text):
        return value
    if _scalars.is_scalar(value):
        return Text([(value, spec)])
    if isinstance(value, (Struct, dict)):
        members = value._members if isinstance(value, Struct) else value
        return "{" + join((f"{name!r}: " + formatted(member, spec) for name, member in members.items()), ", ") + "}"
    if isinstance(value, (tuple, list, Matrix)):
        return "[" + join(value, ", ", spec) + "]"
    if isinstance(value, FIELDS):
        raise TypeError(f"{value!r} is a whole field; print its elements, or print it from Python")
    return Text([format(value, spec)])


def format_method(template: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Text:
    """`template.format(*args, **kwargs)`."""
    formatter, pieces, automatic = string.Formatter(), [], 0
    for literal, field, spec, _ in formatter.parse(template):
        pieces.append(Text([literal]))
        if field is None:
            continue
        if field[:1] in ("", ".", "["):
            field, automatic = f"{automatic}{field}", automatic + 1
        try:
            value = formatter.get_field(field, args, kwargs)[0]
        except LookupError:
            raise ValueError(f"the format {template!r} has a field {{{field}}} but no value for it") from None
        pieces.append(formatted(value, formatter.vformat(spec or "", args, kwargs)))
    return join(pieces)


def percent(template: str, operand: Any) -> Text:
    """`template % operand`."""
    values = list(operand) if isinstance(operand, tuple) else [operand]
    fields = [field for field in _PERCENT_FIELD.finditer(template) if field[0] != "%%"]
    if not isinstance(operand, dict) and len(fields) != len(values):
        raise ValueError(f"the format {template!r} has {len(fields)} fields but got {len(values)} values")
    pieces: list[Any] = []
    end = 0
    for number, field in enumerate(fields):
        value = operand[field["key"]] if isinstance(operand, dict) else values[number]
        flags, kind = field["flags"], field["kind"].strip("sr")
        if kind in ("d", "i") and _scalars.is_scalar(value) and _dtypes.is_float(_scalars.type_of(value)):
            value = _scalars.convert(value, _dtypes.i64)
        align = "<" if "-" in flags else ">" if isinstance(value, str) else ""
        spec = align + "".join(flag for flag in "+ #0" if flag in flags) + field["size"] + kind
        pieces += [template[end : field.start()].replace("%%", "%"), formatted(value, spec)]
        end = field.end()
    return join([*pieces, template[end:].replace("%%", "%")])


def _typed(scalar: Any, spec: str, shortest: bool) -> tuple[Any, str]:
    """Fits a scalar and its specification to each other. The defaults are Taichi's."""
    scalar_type = _scalars.type_of(scalar)
    spec = re.sub("l*[iud]$", "d", spec)
    if not _dtypes.is_float(scalar_type):
        if spec[-1:].lower() in ("e", "f", "g"):
            return _scalars.convert(scalar, _dtypes.f64) if isinstance(scalar, Expr) else scalar, spec
        if scalar_type is _core.Type.u1:
            scalar = _scalars.convert(scalar, _dtypes.resolve(int))
        if "." in spec and not isinstance(scalar, Expr):
            # Python's format has no precision for integers.
            scalar = Expr(_scalars.lower(_scalars.convert(scalar, _dtypes.i64)))
        return scalar, spec
    if spec[-1:].isalpha() or (shortest and not spec):
        return scalar, spec
    return scalar, spec + ("f" if "." in spec else ".12f" if scalar_type is _core.Type.f64 else ".6f")


def _as_run_time(symbol: Any, spec: str) -> Any:
    """A run-time value that prints as Python prints the number, if there is one."""
    common = _COMMON_SPEC.fullmatch(spec)
    if common is None:
        return symbol
    if common["kind"] not in ("", "d"):
        return Expr(_scalars.lower(_scalars.convert(symbol, _dtypes.f64)))
    if isinstance(symbol, int) and abs(symbol) < 2**63:
        return Expr(_scalars.lower(_scalars.convert(symbol, _dtypes.i64)))
    return symbol


def _compiled(text: Text, shortest: bool) -> tuple[str, list[_core.Value]]:
    """A format for the core, and the values for its fields."""
    template, values = "", []
    for part in text.parts:
        if not isinstance(part, str):
            scalar, spec = _typed(*part, shortest)
            if _lengths.is_open(scalar):
                scalar = _as_run_time(scalar, spec)
            if isinstance(scalar, Expr):
                template += f"{{:{spec}}}"
                values.append(scalar.value)
                continue
            part = format(scalar, spec)
        template += part.replace("{", "{{").replace("}", "}}")
    return template.encode(errors="backslashreplace").decode(), values


def kernel_print(*values: Any, sep: str | None = None, end: str | None = None, flush: bool = False) -> None:
    for name, given in (("sep", sep), ("end", end)):
        if not isinstance(given, str | None):
            raise TypeError(f"{name} is {_scalars.describe(given)} but must be a string")
    text = join(values, " " if sep is None else sep) + ("\n" if end is None else end)
    _state.builder().print(*_compiled(text, shortest=False))


def fail(message: Any) -> None:
    _state.builder().fail_with(*_compiled(formatted(message), shortest=True))
