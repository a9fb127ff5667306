"""Memory that another library owns, on loan to kernels. PyTorch is imported only by those who pass its tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback.taichi._base import _cuda_arrays, _half_gradients, _torch_autograd, _torch_cuda, _torch_functions
from pullback.taichi._base._cuda_arrays import CudaArray

_NOTHING = contextlib.nullcontext()
_TENSOR_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def _is_supported(dtype: object) -> bool:
    return str(dtype).removeprefix("torch.") in _TENSOR_TYPES


def check_tensor(label: str, tensor: Any, runtime: _core.Runtime) -> None:
    if not tensor.is_cpu:
        if not tensor.is_cuda:
            place = "cuda:0" if runtime.uses_cuda else "the CPU"
            raise _core.InvalidArgument(f"{label} is on {tensor.device} but kernels run on {place}; pass .cpu()")
        _cuda_arrays.require_our_gpu(label, tensor.device.index, runtime, ".cpu()")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise TypeError(f"{label} is a sparse or nested tensor but must be a dense one")
    if not _is_supported(tensor.dtype):
        raise TypeError(f"{label} holds {tensor.dtype} but must hold integers, bool, float16, float32 or float64")


def describe_lost_gradient(label: str) -> str:
    return (
        f"{label} is a tensor that requires a gradient, but it is passed by value and so gets none. Annotate it with "
        "ti.types.ndarray() and index it, with [None] if it has no axes; or pass .detach()"
    )


def view(label: str, tensor: Any, runtime: _core.Runtime) -> npt.NDArray[Any] | CudaArray:
    check_tensor(label, tensor, runtime)
    if tensor.requires_grad or type(tensor) is not sys.modules["torch"].Tensor:
        tensor = _torch_autograd.values_of(label, tensor)
    if not tensor.is_contiguous() or tensor.is_neg():
        raise _core.InvalidArgument(
            f"{label} has shape {tuple(tensor.shape)} and strides {tensor.stride()} but must be contiguous, since it "
            "is used in place; pass .contiguous()"
        )
    return tensor.numpy() if tensor.is_cpu else _torch_cuda.view(label, tensor)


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
    # Whether no gradient may leave or enter it in this launch, although it has one.
    constant: bool = False
    # Whether PyTorch has just computed it inside the mode, maybe from values that have lost their derivative.
    is_computed: bool = False
    # Whether it is a float32 copy of a float16 tensor.
    is_widened: bool = False

    @property
    def identity(self) -> Hashable:
        """Loans that agree on this are one array to a kernel."""
        if self.exclusive:
            return self
        owner = id(self.tensor) if self.has_gradient else None
        values = self.values
        if isinstance(values, CudaArray):
            address = values.address
        else:
            address = values.__array_interface__["data"][0] if self.tensor is None else self.tensor.data_ptr()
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
        lent = _torch_autograd.gradient_of(self.tensor)
        if _half_gradients.is_half(self.tensor):
            lent = _half_gradients.twin_of(lent)
        gradient = view(f"{core.name}.grad", lent, runtime)
        if isinstance(gradient, np.ndarray):
            core.borrow_gradient(gradient)
        else:
            core.borrow_gradient_on_gpu(gradient.exported)

    @property
    def has_half_gradient(self) -> bool:
        return self.has_gradient and self.values.dtype == np.float16

    def round_gradient(self) -> None:
        """For one that `has_half_gradient`, once kernels may have written that."""
        if (gradient := _torch_autograd.find_gradient(self.tensor)) is not None:
            _half_gradients.round_twin_into(gradient)

    def lend_zero_gradient(self) -> None:
        assert self.core is not None
        lend_zero_gradient(self.core, self.values.shape, self.values.dtype, self.tensor.device)


def lend_zero_gradient(core: _core.Field, shape: tuple[int, ...], dtype: np.dtype[Any], device: Any) -> Any:
    """Gives the new tensor that serves in place of `.grad`."""
    torch, dtype = sys.modules["torch"], np.promote_types(dtype, np.float32)
    if device.type == "cpu":
        # NumPy's zeros take no memory until they are written.
        plane = np.zeros(shape, dtype)
        core.borrow_gradient(plane)
        return torch.from_numpy(plane)
    zeros = torch.empty(0, dtype=getattr(torch, dtype.name), device=device).new_zeros(shape)
    core.borrow_gradient_on_gpu(_torch_cuda.view(f"{core.name}.grad", zeros).exported)
    return zeros


class Lender:
    """Turns a launch's arrays into fields. This one remembers nothing from launch to launch."""

    # Where `to_torch` puts a tensor if it is not told. None is the CPU.
    device: Any = None

    def __init__(self, runtime: _core.Runtime) -> None:
        self._runtime = runtime
        # Of the launch that is being made.
        self._reverse = False
        self.writes_gradients = False
        # How many tapes are open inside its own mode. Modes that nest share the outermost one's lender.
        self.inner_tapes = 0
        # The float16 tensors whose gradients the launch that is being made may write.
        self._unrounded: list[Loan] = []

    @property
    def differentiates_copies(self) -> bool:
        """Whether `from_torch` and `to_torch` are launches."""
        return False

    @property
    def replays(self) -> bool:
        """Whether what is done may be repeated on other values. All copies are then launches, of integers too."""
        return False

    def note_look(self, number: Any) -> None:
        """Python has compared a tracked number, or taken its value."""

    def end_call(self) -> None:
        """After a custom call that has succeeded."""

    def is_cut(self) -> bool:
        """Whether `torch.no_grad()` has been entered inside the open mode."""
        return False

    def follows(self, tensor: Any) -> bool:
        """Whether the open mode has a derivative to carry through this tensor."""
        return False

    def launching(self, arguments: Sequence[Any], reverse: bool) -> contextlib.AbstractContextManager[None]:
        """Goes around each launch that Python makes, and may have another lender serve it."""
        self._reverse = reverse
        return _NOTHING

    def prepare_to_nest(self) -> None:
        """Comes before a tape or forward mode begins inside the open one."""

    def partner_for(self, partner: Callable[[], None] | None) -> Callable[[], None] | None:
        """What the tape is given as the partner of a custom call that is about to begin."""
        return partner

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
        _torch_autograd.refuse_transformed(label, tensor)
        return Loan(view(label, tensor, self._runtime), tensor, tensor.requires_grad)

    def _has_real_gradient(self, loan: Loan) -> bool:
        """Under `torch.no_grad()` no `.grad` is made for nothing, since an optimizer would then step with it."""
        return (
            self._reverse
            or self.writes_gradients
            or _torch_autograd.is_grad_enabled()
            or _torch_autograd.find_gradient(loan.tensor) is not None
            or _torch_autograd.in_function_forward()
        )

    def _lend_gradient(self, loan: Loan, core: _core.Field, written: bool) -> None:
        if not self._has_real_gradient(loan):
            loan.lend_zero_gradient()
            return
        if self._reverse or self.writes_gradients:
            _torch_functions.claim_gradient(core.name, loan.tensor, written)
        if self.writes_gradients:
            self._note_seeding(loan.tensor)
        loan.lend_gradient(core, self._runtime)

    def _note_seeding(self, tensor: Any) -> None:
        """So that the next tape takes its `.grad` as changed."""
        sys.modules["torch"].autograd.graph.increment_version(_torch_autograd.gradient_of(tensor))

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        """The field for a launch that is about to run. `written` is true of the kernel, not of its reverse."""
        if loan.core is None:
            loan.core = loan.borrow(name, scalar_type, self._runtime)
            if loan.has_gradient:
                self._lend_gradient(loan, loan.core, written)
        if (self._reverse or self.writes_gradients) and loan.has_half_gradient and self._has_real_gradient(loan):
            loan.lend_gradient(loan.core, self._runtime)
            self._unrounded.append(loan)
        if loan.has_gradient and _torch_autograd.in_function_forward():
            _torch_functions.note_forward(loan.tensor)
        if written and loan.tensor is not None and not self._reverse:
            _torch_autograd.note_write(name, loan.tensor)
        return loan.core

    def end_launch(self) -> None:
        while self._unrounded:
            self._unrounded.pop().round_gradient()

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
        _torch_autograd.refuse_transformed(label, tensor)
        return tensor.tolist() if tensor.ndim != 1 or len(tensor) != 1 else tensor.item()

    def retain(self, program: _core.Program, arguments: Sequence[Any]) -> bool:
        """Whether it will keep `program` for as long as `lend` would give the same fields for these objects."""
        return False

    def keep(self, argument: Any) -> Any:
        """What a custom gradient is given later in place of this argument of its call."""
        return argument
