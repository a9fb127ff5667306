"""Memory that NumPy or PyTorch owns, on loan to kernels. PyTorch is imported only by those who pass its tensors."""

from __future__ import annotations

import dataclasses
import functools
import sys
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback._warnings import warn

# On a `.grad` tensor: its version when a tape last finished with it. While that stands, it holds results, not seeds.
_STAMP = "_pullback_version"
_TENSOR_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64".split()


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def check_tensor(label: str, tensor: Any) -> None:
    if not tensor.is_cpu:
        raise _core.InvalidArgument(f"{label} is on {tensor.device} but kernels run on the CPU; pass .cpu()")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise TypeError(f"{label} is a sparse or nested tensor but must be a dense one")
    if str(tensor.dtype).removeprefix("torch.") not in _TENSOR_TYPES:
        raise TypeError(f"{label} holds {tensor.dtype} but must hold integers, bool, float32 or float64")


def _view(label: str, tensor: Any) -> npt.NDArray[Any]:
    check_tensor(label, tensor)
    if not tensor.is_contiguous() or tensor.is_neg():
        raise _core.InvalidArgument(
            f"{label} has shape {tuple(tensor.shape)} and strides {tensor.stride()} but must be contiguous, since it "
            "is used in place; pass .contiguous()"
        )
    values: npt.NDArray[Any] = tensor.detach().numpy()
    return values


def _gradient_of(tensor: Any) -> Any:
    """As in Taichi, a tensor that requires a gradient has one from its first launch on, leaf or not."""
    if tensor.is_leaf:
        gradient = tensor.grad
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            gradient = tensor.grad
    if gradient is None:
        gradient = tensor.grad = tensor.new_zeros(tensor.shape)
    return gradient


@dataclasses.dataclass(eq=False)
class Loan:
    """One array argument."""

    values: npt.NDArray[Any]
    tensor: Any = None
    has_gradient: bool = False
    # Whether nothing but kernels can change it while a tape needs it.
    exclusive: bool = False
    core: _core.Field | None = None
    version: int | None = None

    @functools.cached_property
    def identity(self) -> Hashable:
        """Loans that agree on this are one array to a kernel."""
        if self.exclusive:
            return self
        owner = _gradient_of(self.tensor).data_ptr() if self.has_gradient else None
        values = self.values
        return values.__array_interface__["data"][0], values.shape, values.flags.c_contiguous, values.dtype, owner

    def borrow(self, name: str, scalar_type: _core.Type) -> _core.Field:
        transposed = not self.values.flags.c_contiguous
        return _core.borrow(name, scalar_type, self.values.T if transposed else self.values, transposed, self.exclusive)

    def lend_gradient(self, core: _core.Field) -> None:
        core.borrow_gradient(_view(f"{core.name}.grad", _gradient_of(self.tensor)))


class Lender:
    """Turns a launch's arrays into fields. This one remembers nothing from launch to launch."""

    # Whether `from_torch` and `to_torch` carry gradients.
    differentiates_copies = False

    def __init__(self, with_gradients: bool = True) -> None:
        self._with_gradients = with_gradients

    def admit(self, labels: Sequence[str], arguments: Sequence[Any]) -> list[Any]:
        """Gives the arguments with a `Loan` for each NumPy array and tensor."""
        admitted = []
        for label, argument in zip(labels, arguments, strict=True):
            if isinstance(argument, np.ndarray):
                admitted.append(Loan(argument))
            else:
                admitted.append(self._admit_tensor(label, argument) if is_tensor(argument) else argument)
        return admitted

    def _admit_tensor(self, label: str, tensor: Any) -> Loan:
        return Loan(_view(label, tensor), tensor, self._with_gradients and tensor.requires_grad)

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        """The field for a launch that is about to run."""
        if loan.core is None:
            loan.core = loan.borrow(name, scalar_type)
            if loan.has_gradient:
                loan.lend_gradient(loan.core)
        if written and loan.tensor is not None:
            # So that PyTorch notices if it has saved the old contents for a backward pass of its own.
            sys.modules["torch"].autograd.graph.increment_version(loan.tensor)
        return loan.core

    def retain(self, program: _core.Program, arguments: Sequence[Any]) -> bool:
        """Whether it will keep `program` for as long as `lend` would give the same fields for these objects."""
        return False

    def keep(self, argument: Any) -> Any:
        """What a custom gradient is given later in place of this argument of its call."""
        return argument


class TapeLender(Lender):
    """Knows each array as one field for as long as a tape is open."""

    def __init__(self, runtime: _core.Runtime, warns: bool = True) -> None:
        super().__init__()
        self._runtime = runtime
        self._loans: dict[Hashable, Loan] = {}
        self._warns = warns

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        known = self._loans.setdefault(loan.identity, loan)
        if not loan.has_gradient:
            loan.core = known.core
            return super().lend(name, scalar_type, loan, written)
        if known.version not in (None, known.tensor._version) and self._warns and not self._runtime.in_custom_call:
            warn(
                f"PyTorch changed {name} in place between two launches on this tape. The tape cannot see how, so it "
                "takes that as adding a constant; do it in a kernel, or use pullback.torch.differentiable"
            )
        core = super().lend(name, scalar_type, known, written)
        known.version = known.tensor._version
        return core

    def begin_backward(self) -> None:
        self._warns = False
        for loan in self._loans.values():
            if loan.has_gradient and loan.core is not None:
                gradient = _gradient_of(loan.tensor)
                loan.lend_gradient(loan.core)
                loan.core.mark_gradient(getattr(gradient, _STAMP, None) != gradient._version)

    def end_backward(self) -> None:
        for loan in self._loans.values():
            if loan.has_gradient:
                gradient = _gradient_of(loan.tensor)
                setattr(gradient, _STAMP, gradient._version)
