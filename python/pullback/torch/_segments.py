"""A segment is launches that follow one another, with no use of their tensors by PyTorch in between."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from pullback import _core
from pullback.taichi._base import _external_arrays, _torch_autograd, _torch_cuda
from pullback.taichi._base._external_arrays import Lender, Loan

if TYPE_CHECKING:
    from pullback.torch._replay._stages import Stage

# From this many elements on, it pays to find out whether a tensor has been copied before.
LARGE = 1024


class Operand(NamedTuple):
    """What a backward pass needs to know of a tensor that has a gradient."""

    field: _core.Field
    shape: tuple[int, ...]
    # These two are as kernels had it.
    dtype: Any
    device: torch.device
    written: bool


@dataclasses.dataclass(eq=False)
class Argument:
    """A tensor that a segment's kernels were given."""

    # None once the segment has ended, since the tensor's history may come to own it.
    original: Tensor | None
    # Its `tensor` has no history. It is the original's memory if kernels can use that, and otherwise a copy.
    loan: Loan
    written: bool = False


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(member)


def densify(label: str, tensor: Tensor, runtime: _core.Runtime) -> Tensor:
    """Its values as kernels can use them: the same memory if possible, and otherwise a copy."""
    narrow = tensor.is_floating_point() and tensor.dtype is not torch.float64
    device = tensor.device if _torch_cuda.is_with_kernels(tensor, runtime) else "cpu"
    dense: Tensor = _torch_autograd.values_of(label, tensor).to(device, torch.float32 if narrow else tensor.dtype)
    _external_arrays.check_tensor(label, dense, runtime)
    return dense.resolve_neg().contiguous()


def loan_of(label: str, dense: Tensor) -> Loan:
    values = _torch_cuda.view(label, dense) if dense.is_cuda else dense.numpy()
    return Loan(values, dense, dense.is_floating_point(), exclusive=True)


def changed_unseen(label: str) -> Exception:
    return _core.GradientError(
        f"{label} was changed in place by code that hides it, such as TorchScript or an extension, after a kernel had "
        "used it; pass that code a .clone()"
    )


class Segment(Lender):
    """As a lender, it serves the custom gradients of its backward pass."""

    def __init__(self, runtime: _core.Runtime) -> None:
        super().__init__(runtime)
        # By the id of the original, and of the loan's tensor.
        self._by_id: dict[int, Argument] = {}
        self.arguments: list[Argument] = []
        self.streams = Streams()

    def find(self, tensor: Tensor) -> Argument | None:
        found = self._by_id.get(id(tensor))
        return found if found and (found.original is tensor or found.loan.tensor is tensor) else None

    def add(self, label: str, tensor: Tensor, dense: Tensor) -> Argument:
        argument = self._by_id[id(tensor)] = self._by_id[id(dense)] = Argument(tensor, loan_of(label, dense))
        argument.loan.is_widened = tensor.dtype is torch.float16
        self.arguments.append(argument)
        return argument

    def _admit_tensor(self, label: str, tensor: Tensor) -> Loan:
        found = self.find(tensor)
        return found.loan if found else super()._admit_tensor(label, tensor)

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        if not loan.exclusive:
            return super().lend(name, scalar_type, loan, written)
        if loan.core is None:
            loan.core = loan.borrow(name, scalar_type, self._runtime)
            if loan.has_gradient:
                loan.core.add_gradient()
        return loan.core

    def copy_back(self, results: dict[Argument, Tensor]) -> None:
        """Between tensors with the same memory this copies nothing but the history."""
        for argument in self.arguments:
            if argument.written and (result := results.get(argument, argument.loan.tensor)) is not argument.original:
                assert argument.original is not None
                Tensor.copy_(argument.original, result)


class Streams(set[int | None]):
    """Those that a segment's launches have followed."""

    def find(self) -> int | None:
        self.add(stream := _torch_cuda.current_stream())
        return stream


class Joiner(abc.ABC):
    """Makes each segment of a call a part of PyTorch's graph."""

    # Whether the segment must end before anything else can look at what it has written.
    has_written = False

    @abc.abstractmethod
    def add(self, segment: Segment, label: str, tensor: Tensor) -> Argument: ...

    @abc.abstractmethod
    def note_write(self, name: str, argument: Argument, is_cut: bool) -> None:
        """Before a segment first writes it."""

    def expose(self, tensors: Iterable[Tensor]) -> None:  # noqa: B027
        """PyTorch is about to work on these inside a custom call, where the segment cannot end."""

    def room_within(self, memory_limit: int) -> int:
        """How much of it the next segment may use."""
        return memory_limit

    def make_room(self, memory_limit: int) -> None:  # noqa: B027
        """Before that segment's launches."""

    def shared_copies(self) -> dict[_core.Field, _core.CellCopies]:
        """Of the tensors that are as earlier segments had them."""
        return {}

    @abc.abstractmethod
    def join(self, segment: Segment, tape: _core.DeferredTape, stage: Stage) -> None: ...

    @abc.abstractmethod
    def finish(self, leftovers: _core.Leftovers) -> None:
        """After the last segment of a call that has succeeded."""

    def stop(self) -> None:  # noqa: B027
        """However the call has ended."""
