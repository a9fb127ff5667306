"""A shorthand for a bitmasked grid of structs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from pullback._core import InvalidArgument
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._layout import axes, integers, root
from pullback.taichi._fields._struct_field import StructField
from pullback.taichi._kernels._kernel import kernel
from pullback.taichi._kernels._loops import grouped
from pullback.taichi._values._annotations import Template
from pullback.taichi._values._dtypes import i64
from pullback.taichi._values._structs import Struct

__all__ = ["grid", "usage"]


def grid(field_dict: Mapping[str, Any], shape: tuple[int, ...]) -> StructField:
    """A field of structs with these members, in which each cell is active once it has been written."""
    lengths = integers("shape", shape)
    if not lengths:
        raise InvalidArgument("shape is () but must have at least one axis")
    cells: StructField = Struct.field(field_dict)
    root.bitmasked(axes(*range(len(lengths))), lengths).place(cells)
    return cells


@kernel
def _count_active(x: Template) -> i64:  # type: ignore[valid-type]
    count: i64 = 0  # type: ignore[valid-type]
    for _ in grouped(x):
        count += 1
    return count


def usage(x: Field | StructField) -> float:
    """The share of the field's cells that are active."""
    return float(_count_active(x) / math.prod(x.shape))
