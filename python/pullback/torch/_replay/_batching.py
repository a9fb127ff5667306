"""Under vmap, a kernel may write a batch into a tensor that is none, such as a new `torch.zeros`.

PyTorch refuses that for its own operators. But kernels have no other way to give a result, so a tensor that was made
inside the function is turned into a batch, along with its views.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from pullback import _core
from pullback.taichi._base._torch_autograd import memory_of
from pullback.torch._replay._transforms import is_batched
from pullback.torch._segments import tensors_in


class Newborns:
    def __init__(self) -> None:
        # By memory, the tensor that was made there, and then its views.
        self._families: dict[int | None, list[weakref.ref[Tensor]]] = {}

    def note(self, arguments: object, result: object) -> None:
        """After each operator."""
        given = list(tensors_in(arguments))
        for tensor in tensors_in(result):
            if any(tensor is each for each in given) or (memory := memory_of(tensor)) is None:
                continue
            if all(memory != memory_of(each) for each in given):
                self._families[memory] = [weakref.ref(tensor)]
            elif memory in self._families:
                self._families[memory].append(weakref.ref(tensor))

    def widen(self, label: str, tensor: Tensor, like: Tensor) -> None:
        """Makes `tensor` a batch wherever `like` is one."""
        base, *views = [member() for member in self._families.pop(memory_of(tensor), ())] or [None]
        try:
            if base is None:
                raise RuntimeError("it was not made inside the function")
            alive = [view for view in views if view is not None]
            _widen(base, alive, like)
        except RuntimeError as error:
            raise _core.Unsupported(
                f"under vmap a kernel writes a batch into {label}, which is no batch and cannot become one; make it "
                "from an input that is, as with x.new_zeros(...)"
            ) from error
        self._families[memory_of(base)] = [weakref.ref(each) for each in (base, *alive)]


def _widen(base: Tensor, views: list[Tensor], like: Tensor) -> None:
    def is_part(view: Tensor) -> bool:
        return view._base is base and view.dtype is base.dtype

    if views and (is_batched(base) or not base.is_contiguous() or not all(map(is_part, views))):
        raise RuntimeError("its views cannot be made again")
    wide = (base + like.new_zeros((), dtype=base.dtype)).contiguous()
    places = [(view.shape, view.stride(), view.storage_offset()) for view in views]
    swap: Callable[[Tensor, Tensor], None] = torch.utils.swap_tensors
    # A tensor cannot be swapped while a view holds it.
    for view in views:
        swap(view, torch.empty(0))
    swap(base, wide)
    for view, place in zip(views, places, strict=True):
        swap(view, base.as_strided(*place))
