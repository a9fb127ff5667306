"""Memory that another library owns, on loan to kernels. PyTorch is imported only by those who pass its tensors."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback._warnings import warn
from pullback.taichi._base import _cuda_arrays, _torch_cuda
from pullback.taichi._base._cuda_arrays import CudaArray

# On a `.grad` tensor: its version when a tape last finished with it. While that stands, it holds results, not seeds.
_STAMP = "_pullback_version"
_TENSOR_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64".split()


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def check_tensor(label: str, tensor: Any, runtime: _core.Runtime) -> None:
    if not tensor.is_cpu:
        if not tensor.is_cuda:
            place = "cuda:0" if runtime.uses_cuda else "the CPU"
            raise _core.InvalidArgument(f"{label} is on {tensor.device} but kernels run on {place}; pass .cpu()")
        _cuda_arrays.require_our_gpu(label, tensor.device.index, runtime, ".cpu()")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise TypeError(f"{label} is a sparse or nested tensor but must be a dense one")
    if str(tensor.dtype).removeprefix("torch.") not in _TENSOR_TYPES:
        raise TypeError(f"{label} holds {tensor.dtype} but must hold integers, bool, float32 or float64")


def describe_lost_gradient(label: str) -> str:
    return (
        f"{label} is a tensor that requires a gradient, but it is passed by value and so gets none. Annotate it with "
        "ti.types.ndarray() and index it, with [None] if it has no axes; or pass .detach()"
    )


def view(label: str, tensor: Any, runtime: _core.Runtime) -> npt.NDArray[Any] | CudaArray:
    check_tensor(label, tensor, runtime)
    if not tensor.is_contiguous() or tensor.is_neg():
        raise _core.InvalidArgument(
            f"{label} has shape {tuple(tensor.shape)} and strides {tensor.stride()} but must be contiguous, since it "
            "is used in place; pass .contiguous()"
        )
    return tensor.detach().numpy() if tensor.is_cpu else _torch_cuda.view(label, tensor)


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

    values: npt.NDArray[Any] | CudaArray
    tensor: Any = None
    has_gradient: bool = False
    # Whether nothing but kernels can change it while a tape needs it.
    exclusive: bool = False
    core: _core.Field | None = None
    # A CUDA array that is not a tensor, and so is used on a stream that we do not know.
    exporter: Any = None

    @functools.cached_property
    def identity(self) -> Hashable:
        """Loans that agree on this are one array to a kernel."""
        if self.exclusive:
            return self
        owner = _gradient_of(self.tensor).data_ptr() if self.has_gradient else None
        values = self.values
        address = values.address if isinstance(values, CudaArray) else values.__array_interface__["data"][0]
        return address, values.shape, values.flags.c_contiguous, values.dtype, owner

    def may_share_memory(self, other: Loan) -> bool:
        ours, theirs = self.values, other.values
        if isinstance(ours, np.ndarray):
            return isinstance(theirs, np.ndarray) and np.may_share_memory(ours, theirs)
        return isinstance(theirs, CudaArray) and ours.overlaps(theirs)

    def borrow(self, name: str, scalar_type: _core.Type, runtime: _core.Runtime) -> _core.Field:
        values = self.values
        transposed = not values.flags.c_contiguous
        if isinstance(values, np.ndarray):
            return _core.borrow(name, scalar_type, values.T if transposed else values, transposed, self.exclusive)
        return _core.borrow_on_gpu(runtime, name, scalar_type, values.exported, transposed, self.exclusive)

    def lend_gradient(self, core: _core.Field, runtime: _core.Runtime) -> None:
        gradient = view(f"{core.name}.grad", _gradient_of(self.tensor), runtime)
        if isinstance(gradient, np.ndarray):
            core.borrow_gradient(gradient)
        else:
            core.borrow_gradient_on_gpu(gradient.exported)


class Lender:
    """Turns a launch's arrays into fields. This one remembers nothing from launch to launch."""

    # Whether `from_torch` and `to_torch` carry gradients.
    differentiates_copies = False
    # Where `to_torch` puts a tensor if it is not told. None is the CPU.
    device: Any = None

    def __init__(self, runtime: _core.Runtime, with_gradients: bool = True) -> None:
        self._runtime = runtime
        self._with_gradients = with_gradients

    def admit(self, labels: Sequence[str], arguments: Sequence[Any]) -> list[Any]:
        """Gives the arguments with a `Loan` for each NumPy array, tensor and CUDA array."""
        admitted = []
        for label, argument in zip(labels, arguments, strict=True):
            if isinstance(argument, np.ndarray):
                admitted.append(Loan(argument))
            elif is_tensor(argument):
                admitted.append(self._admit_tensor(label, argument))
            elif _cuda_arrays.is_cuda_array(argument):
                admitted.append(Loan(_cuda_arrays.view(label, argument, self._runtime), exporter=argument))
            else:
                admitted.append(argument)
        return admitted

    def _admit_tensor(self, label: str, tensor: Any) -> Loan:
        return Loan(view(label, tensor, self._runtime), tensor, self._with_gradients and tensor.requires_grad)

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        """The field for a launch that is about to run."""
        if loan.core is None:
            loan.core = loan.borrow(name, scalar_type, self._runtime)
            if loan.has_gradient:
                loan.lend_gradient(loan.core, self._runtime)
        # So that PyTorch notices if it has saved the old contents for a backward pass of its own. For a view with a
        # history it would also rewrite that history, or refuse the view from then on.
        if written and loan.tensor is not None and not (loan.tensor.requires_grad and loan.tensor._base is not None):
            sys.modules["torch"].autograd.graph.increment_version(loan.tensor)
        return loan.core

    def order(self, program: _core.Program, arrays: Sequence[Any]) -> None:
        """Has each launch of `program` come in order with what the owners of its CUDA memory do."""
        loans = [each for each in arrays if isinstance(each, Loan) and isinstance(each.values, CudaArray)]
        if loans:
            foreign = [loan.exporter is not None for loan in loans]
            program.share((lambda: None) if all(foreign) else self._stream_finder(), any(foreign))

    def _stream_finder(self) -> Callable[[], int | None]:
        return _torch_cuda.current_stream

    def numbers_of(self, label: str, tensor: Any) -> Any:
        """For a tensor that is passed by value."""
        return tensor.tolist() if tensor.ndim != 1 or len(tensor) != 1 else tensor.item()

    def retain(self, program: _core.Program, arguments: Sequence[Any]) -> bool:
        """Whether it will keep `program` for as long as `lend` would give the same fields for these objects."""
        return False

    def keep(self, argument: Any) -> Any:
        """What a custom gradient is given later in place of this argument of its call."""
        return argument


class TapeLender(Lender):
    """Knows each array as one field for as long as a tape is open."""

    def __init__(self, runtime: _core.Runtime, warns: bool = True) -> None:
        super().__init__(runtime)
        self._loans: dict[Hashable, Loan] = {}
        self._warns = warns
        # By storage, since views count their changes together.
        self._versions: dict[int, int] = {}
        # The start, end and loan of each tensor with a gradient that was written, in order and apart.
        self._written: list[tuple[int, int, Loan]] = []

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        known = self._loans.setdefault(loan.identity, loan)
        loan.core = known.core
        if loan.tensor is None:
            known.core = super().lend(name, scalar_type, loan, written)
            return known.core
        storage = loan.tensor.untyped_storage().data_ptr()
        changed = loan.has_gradient and self._versions.get(storage, loan.tensor._version) != loan.tensor._version
        if changed and self._warns and not self._runtime.in_custom_call:
            warn(
                f"PyTorch changed {name} in place between two launches on this tape. The tape cannot see how, so it "
                "takes that as adding a constant; do it in a kernel, or use pullback.torch.differentiable"
            )
        known.core = super().lend(name, scalar_type, loan, written)
        if loan.has_gradient:
            self._versions[storage] = loan.tensor._version
            self._watch_views(name, known, written)
        return known.core

    def numbers_of(self, label: str, tensor: Any) -> Any:
        if tensor.requires_grad and self._warns and not self._runtime.in_custom_call:
            warn(describe_lost_gradient(label))
        return super().numbers_of(label, tensor)

    def _watch_views(self, name: str, loan: Loan, written: bool) -> None:
        start = loan.tensor.data_ptr()
        end = start + loan.values.nbytes
        place = bisect.bisect_left(self._written, end, key=lambda entry: entry[0])
        if place == 0 or self._written[place - 1][1] <= start:
            if written and start < end:
                self._written.insert(place, (start, end, loan))
        elif self._written[place - 1][2] is not loan and self._warns:
            warn(
                f"{name} shares memory with another tensor that this tape has written. Each view has a .grad of its "
                "own, so no gradient flows between them; pass one tensor to both kernels, or use "
                "pullback.torch.differentiable"
            )

    def begin_backward(self) -> None:
        self._warns = False
        for loan in self._loans.values():
            # The backward pass winds it back, so its owner's work must come first.
            if loan.exporter is not None and loan.core is not None and loan.values.flags.writeable:
                _cuda_arrays.export(loan.core.name, loan.exporter)
            if loan.has_gradient and loan.core is not None:
                gradient = _gradient_of(loan.tensor)
                loan.lend_gradient(loan.core, self._runtime)
                loan.core.mark_gradient(getattr(gradient, _STAMP, None) != gradient._version)

    def end_backward(self) -> None:
        for loan in self._loans.values():
            if loan.has_gradient:
                gradient = _gradient_of(loan.tensor)
                setattr(gradient, _STAMP, gradient._version)
