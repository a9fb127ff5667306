"""Copies that are kernels, so that gradients flow through them."""

import functools
import sys
from typing import Any

from pullback.taichi._base import _state
from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._fields._constants import leaves, map_leaves
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._ndarray import Ndarray
from pullback.taichi._kernels._kernel import Kernel
from pullback.taichi._kernels._loops import grouped, static
from pullback.taichi._tracking._tracked import Tracked, is_live
from pullback.taichi._values._annotations import MatrixType, NdarrayType, Template
from pullback.taichi._values._dtypes import f64, is_float
from pullback.taichi._values._intrinsics import cast
from pullback.taichi._values._matrix import Matrix, Vector


@functools.cache
def _copier(target_type: Any, source_type: Any, shift: tuple[int, ...]) -> Kernel:
    def copy(target: target_type, source: source_type) -> None:
        if static(len(shift) == 0):
            target[None] = cast(source[None], target.dtype)
        else:
            for index in grouped(target):
                target[index] = cast(source[index + Vector(shift)], target.dtype)

    return Kernel(copy)


@functools.cache
def _filler(element_type: Any, target_type: Any = Template) -> Kernel:
    def fill(target: target_type, value: element_type) -> None:
        target.fill(value)

    return Kernel(fill)


def fill(target: Field, components: list[Any]) -> None:
    shape = target._storage.element_shape
    target._take_name_from_call()
    if not is_float(target.dtype._core):
        components = [int(component) for component in components]
    element_type = MatrixType._of(shape, target.dtype) if shape else target.dtype
    _filler(element_type)(target, Matrix._of(shape, components) if shape else components[0])


@Kernel
def _store(target: NdarrayType(), number: f64) -> None:  # type: ignore[valid-type]
    target[None] = number


def for_torch(arguments: Any) -> Any:
    """With a tensor of no axes for each tracked number, where PyTorch will carry its gradient, and else a float."""

    lender = _state.context().lender
    flows = lender.differentiates_copies or any(is_tensor(leaf) and lender.follows(leaf) for leaf in leaves(arguments))

    def convert(leaf: Any) -> Any:
        if type(leaf) is not Tracked:
            return leaf
        if not (flows and is_live(leaf)):
            return float(leaf)
        torch = sys.modules["torch"]
        tensor = torch.zeros((), dtype=torch.float64, device="cpu", requires_grad=not lender.differentiates_copies)
        _store(tensor, leaf)
        return tensor

    return map_leaves(convert, arguments)


def copy(target: Any, source: Any) -> None:
    """One of them may be a tensor. Their shapes, with those of the elements, must agree."""
    model: Field = target if isinstance(target, Field) and not target._is_flat else source
    types, offsets = [], []
    for side in (target, source):
        if isinstance(side, Field):
            side._take_name_from_call()
        is_field = isinstance(side, Field) and not isinstance(side, Ndarray)
        types.append(Template if is_field else NdarrayType(element_dim=len(model._storage.element_shape)))
        offsets.append(side._storage.offset if is_field else (0,) * len(model.shape))
    _copier(*types, tuple(b - a for a, b in zip(*offsets, strict=True)))(target, source)
