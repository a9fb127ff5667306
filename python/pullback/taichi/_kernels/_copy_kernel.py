"""Copies that are kernels, so that gradients flow through them."""

import functools
from typing import Any

from pullback.taichi._fields._field import Field
from pullback.taichi._fields._ndarray import Ndarray
from pullback.taichi._kernels._kernel import Kernel
from pullback.taichi._kernels._loops import grouped, static
from pullback.taichi._values._annotations import NdarrayType, Template
from pullback.taichi._values._intrinsics import cast
from pullback.taichi._values._matrix import Vector


@functools.cache
def _copier(target_type: Any, source_type: Any, shift: tuple[int, ...]) -> Kernel:
    def copy(target: target_type, source: source_type) -> None:
        if static(len(shift) == 0):
            target[None] = cast(source[None], target.dtype)
        else:
            for index in grouped(target):
                target[index] = cast(source[index + Vector(shift)], target.dtype)

    return Kernel(copy)


def copy(target: Any, source: Any) -> None:
    """One of them may be a tensor. Their shapes, with those of the elements, must agree."""
    model: Field = target if isinstance(target, Field) else source
    types, offsets = [], []
    for side in (target, source):
        is_field = isinstance(side, Field) and not isinstance(side, Ndarray)
        types.append(Template if is_field else NdarrayType(element_dim=len(model._storage.element_shape)))
        offsets.append(side._storage.offset if is_field else (0,) * len(model.shape))
    _copier(*types, tuple(b - a for a, b in zip(*offsets, strict=True)))(target, source)
