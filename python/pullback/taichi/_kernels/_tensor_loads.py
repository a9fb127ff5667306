"""`from_torch` of a tensor that has a derivative, outside a `pullback.torch.differentiable` function."""

import functools
from typing import Any

from pullback import _core
from pullback.taichi._base import _torch_autograd
from pullback.taichi._base._external_arrays import Lender
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._ndarray import Ndarray
from pullback.taichi._kernels._kernel import Kernel
from pullback.taichi._kernels._loops import grouped, static
from pullback.taichi._values._annotations import NdarrayType, Template
from pullback.taichi._values._intrinsics import cast
from pullback.taichi._values._matrix import Vector


@functools.cache
def _adder(is_array: bool, element_dim: int, offset: tuple[int, ...]) -> Kernel:
    tensor_type: Any = NdarrayType(element_dim=element_dim)
    field_type: Any = tensor_type if is_array else Template

    def from_torch(target: field_type, tensor: tensor_type) -> None:
        if static(len(offset) == 0):
            target[None] += cast(tensor[None], target.dtype)
        else:
            for index in grouped(target):
                target[index] += cast(tensor[index - Vector(offset)], target.dtype)

    return Kernel(from_torch)


def load_with_derivative(field: Field, tensor: Any) -> None:
    """The write from the host leaves a field that no kernel has touched an input, which a kernel's store would not."""
    storage = field._storage
    shaped = tensor if tensor.shape == field._array_shape(True) else tensor.unsqueeze(-1)
    dense = shaped.resolve_neg().contiguous()
    field._take_name_from_call()
    field.fill(0)
    _adder(isinstance(field, Ndarray), len(storage.element_shape), storage.offset)(field, dense)


def note_load(field: Field, tensor: Any) -> None:
    """Outside any mode the copy has no derivative, so a `differentiable` function must not be asked for one."""
    context = field._storage.context
    if not (type(context.lender) is Lender and tensor.requires_grad and _torch_autograd.is_grad_enabled()):
        return
    if field._storage.stops_gradient:
        return
    origin = _core.Origin(
        "which from_torch copied from a tensor that requires a gradient. None can flow back through that copy; make it "
        f"inside the differentiable function, or pass .detach().\n{_torch_autograd.user_line()}"
    )
    with context.runtime as runtime:
        context.leftovers = context.leftovers or _core.Leftovers(runtime)
        context.leftovers.add_field(field._storage.core, origin)
        context.loaded.add(field._storage.whole)
