"""Automatic differentiation."""

import math
import numbers
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback._warnings import warn
from pullback.taichi import _inner_modules
from pullback.taichi._base import _errors, _external_arrays, _mode_lenders, _state, _torch_cuda
from pullback.taichi._custom_gradients import grad_for, grad_replaced, no_grad
from pullback.taichi._fields import _field
from pullback.taichi._fields._constants import constant, leaves
from pullback.taichi._fields._storage import Storage
from pullback.taichi._kernels._derivatives import grad, hessian, jacobian
from pullback.taichi._pure._objective import Objective, hvp
from pullback.taichi._tracking import _tensors
from pullback.taichi._tracking._tracked import is_live
from pullback.taichi._tracking._ufuncs import TrackedArray
from pullback.taichi._values import _dtypes

__all__ = [
    "Explanation",
    "FwdMode",
    "Objective",
    "Tape",
    "clear_all_gradients",
    "constant",
    "grad",
    "grad_for",
    "grad_replaced",
    "gradcheck",
    "hessian",
    "hvp",
    "jacobian",
    "no_grad",
]

# Of `Tape(grad_check=...)`, as in Taichi.
_GRAD_CHECK_TOLERANCE = 1e-2


def _storage_of(argument: str, field: object) -> Storage:
    if not isinstance(field, _field.Field) or field._plane is not _core.Plane.primal:
        raise TypeError(f"{argument} is {field!r} but must be a field or a ti.ndarray, not an element or a gradient")
    return field._storage


def _storages_of(argument: str, fields: object) -> list[Storage]:
    return [_storage_of(argument, field) for field in (fields if isinstance(fields, list | tuple) else [fields])]


def _byte_count(limit: object) -> int | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real):
        raise TypeError(f"memory_limit is {limit!r} but must be a number of bytes, such as 256 * 2**20")
    if not float(limit) >= 1:
        raise _core.InvalidArgument(f"memory_limit is {limit!r} but must be at least one byte")
    return int(min(float(limit), 2**62))


def _prepare_to_nest(context: _state.Context) -> bool:
    """Gives whether a mode is open."""
    if context.runtime.region:
        context.lender.prepare_to_nest()
    return bool(context.runtime.region)


class Explanation(str):
    """What `Tape.explain` found, as text. `reaches_loss` is the short answer."""

    reaches_loss: bool

    def __repr__(self) -> str:
        return str(self)


class Tape:
    """Records the kernels launched in a `with` block, and at its end fills in the gradients of `loss`.

    loss: a field, ndarray or tensor of one number, with a gradient. It is set to zero on entry.
    clear_gradients: zero the gradients of all fields and ndarrays on entry; otherwise the new ones are added to them.
        The default is to do so unless the loss is a tensor. Those of tensors are always added to.
    validation: raise `TaichiAssertionError` where Taichi's would: on a write to an element with a gradient that the
        tape has read. It needs `debug=True`, and shows whether a program would be right on Taichi too.
    grad_check: f64 fields whose gradients are compared with finite differences at the end.
    retain_grad: if True, an element's `.grad` is the derivative by the value that was first read from it, so
        computed state has one. If False it is by the value on entry, as in Taichi 1.7. The default is `ti.init`'s.
    memory_limit: the most bytes of saved values. Beyond it the tape takes checkpoints and recomputes.

    Fields hold their forward values afterwards. If the block raises, no gradients are computed.
    """

    def __init__(
        self,
        loss: Any,
        clear_gradients: bool | None = None,
        validation: bool = False,
        grad_check: _field.Field | Sequence[_field.Field] | None = None,
        *,
        retain_grad: bool | None = None,
        memory_limit: float | None = None,
    ) -> None:
        self._loss = loss
        is_tensor = _external_arrays.is_tensor(loss)
        self._context = _state.context() if is_tensor else _storage_of("loss", loss).context
        self._clear_gradients = not is_tensor if clear_gradients is None else bool(clear_gradients)
        self._validate = bool(validation) and self._context.debug
        if validation and not self._validate:
            warn("validation=True checks nothing unless ti.init has debug=True")
        self._checked = [] if grad_check is None else _storages_of("grad_check", grad_check)
        for storage in self._checked:
            storage.use().require_plane(_core.Plane.gradient)
            if storage.dtype is not _dtypes.f64:
                raise _core.InvalidArgument(f"grad_check has {storage.name} in {storage.dtype} but needs fields in f64")
        self._retain_grad = self._context.retain_grad if retain_grad is None else bool(retain_grad)
        self._memory_limit = _byte_count(memory_limit)
        self._recording: _core.Tape | None = None

    def _loss_field(self, lender: _external_arrays.Lender) -> _core.Field:
        if isinstance(self._loss, _field.Field):
            self._loss._storage.suggest_name("loss")
            return self._loss._storage.use()
        (loan,) = lender.admit(["the loss"], [self._loss])
        if not loan.has_gradient:
            raise _core.InvalidArgument("the loss has no gradient; create the tensor with requires_grad=True")
        return lender.lend("loss", _dtypes.BY_NUMPY[loan.values.dtype]._core, loan, written=True)

    def __enter__(self) -> "Tape":
        if self._recording is not None:
            raise _core.Error("a Tape can be entered only once; make a new one for each step")
        context = self._context
        _tensors.watch_readings()
        with context.runtime as runtime, _torch_cuda.in_stream_order(runtime):
            self._is_inner = _prepare_to_nest(context)
            if self._is_inner and _external_arrays.is_tensor(self._loss):
                raise _core.Unsupported("the loss of a tape inside another mode must be a field or a ti.ndarray")
            lender = context.lender if self._is_inner else _mode_lenders.TapeLender(context)
            self._recording = runtime.begin_tape(
                self._loss_field(lender), self._clear_gradients, self._retain_grad, self._memory_limit, self._validate
            )
            try:
                if self._checked:
                    runtime.check_at_end([storage.core for storage in self._checked], _GRAD_CHECK_TOLERANCE)
            except BaseException:
                runtime.end_tape(False)
                raise
            self._outer_lender, context.lender = context.lender, lender
            if self._is_inner:
                lender.inner_tapes += 1
            else:
                runtime.wants_gradients = bool(context.infer_grad)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._context.runtime as runtime, _torch_cuda.in_stream_order(runtime):
            lender = self._context.lender
            if self._is_inner:
                try:
                    runtime.end_tape(kind is None)
                finally:
                    lender.inner_tapes -= 1
                    self._recorded().let_go_of_fields()
                return
            assert isinstance(lender, _mode_lenders.TapeLender)
            differentiate = runtime.wants_gradients = False
            try:
                if kind is None:
                    lender.begin_backward(self._loss)
                    differentiate = True
            finally:
                try:
                    runtime.end_tape(differentiate)
                finally:
                    self._context.lender = self._outer_lender
                    self._recorded().let_go_of_fields()
            if differentiate:
                lender.end_backward()

    def _recorded(self) -> _core.Tape:
        if self._recording is None:
            raise _core.Error("this Tape has recorded nothing yet; use it in a `with` block first")
        return self._recording

    @property
    def peak_bytes(self) -> int:
        """The most that saved values and checkpoints took at once: what `memory_limit` bounds."""
        return self._recorded().peak_bytes

    def explain(self, field: _field.Field) -> Explanation:
        """Says whether `field` reaches the loss and, if not, at which kernel and line the chain ends."""
        reaches_loss, text = self._context.runtime.explain(self._recorded(), _storage_of("field", field).use())
        explanation = Explanation(text)
        explanation.reaches_loss = reaches_loss
        return explanation


class FwdMode:
    """In a `with` block, kernels also compute each field's `.dual`: its derivative along `seed`.

    loss: the field, or fields, whose duals are wanted.
    param: the field to differentiate by.
    seed: a direction, with a number for each of `param`'s. The default, for one number, is 1.
    clear_gradients: zero all duals on entry. Otherwise those of other fields count as seeds too.
    """

    def __init__(
        self,
        loss: _field.Field | Sequence[_field.Field],
        param: _field.Field,
        seed: npt.ArrayLike | None = None,
        clear_gradients: bool = True,
    ) -> None:
        self._storage = _storage_of("param", param)
        losses = _storages_of("loss", loss)
        # A parameter that is updated in place holds a result at the end, and no longer the seed.
        self._keeps_dual = self._storage in losses
        for storage in (*losses, self._storage):
            storage.use().require_plane(_core.Plane.dual)
        shape = param.shape + self._storage.element_shape
        entries = list(leaves(seed))
        direction: npt.NDArray[Any]
        if any(map(is_live, entries)):
            direction = np.fromiter(entries, object).view(TrackedArray)
        else:
            direction = np.asarray([1.0] if seed is None else seed, dtype=np.float64)
        if direction.size != math.prod(shape):
            given = "is missing" if seed is None else f"has {direction.size} numbers"
            raise _core.InvalidArgument(f"seed {given} but must have one for each of the {math.prod(shape)} of param")
        self._losses = losses
        self._dual = param.dual
        self._seed = direction.reshape(shape)
        self._clear_gradients = bool(clear_gradients)

    def __enter__(self) -> "FwdMode":
        context = self._storage.context
        _tensors.watch_readings()
        with context.runtime as runtime:
            is_inner = _prepare_to_nest(context)
            runtime.begin_forward_mode(self._storage.use(), self._clear_gradients)
            try:
                self._dual.from_numpy(self._seed)
            except BaseException:
                runtime.end_forward_mode([])
                raise
            self._outside = context.lender, runtime.wants_gradients
            if context.timings is not None:
                context.timings.forward_modes += 1
            if not is_inner:
                context.lender, runtime.wants_gradients = _mode_lenders.ForwardLender(runtime), bool(context.infer_grad)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._storage.context.runtime as runtime:
            self._storage.context.lender, runtime.wants_gradients = self._outside
            if timings := self._storage.context.timings:
                timings.forward_modes -= 1
            try:
                runtime.end_forward_mode([storage.core for storage in self._losses if kind is None])
            finally:
                if not self._keeps_dual:
                    self._dual.fill(0)


def gradcheck(
    compute: Callable[[], object],
    loss: _field.Field,
    inputs: _field.Field | Sequence[_field.Field] = (),
    *,
    step: float | None = None,
    tolerance: float | None = None,
) -> bool:
    """Compares the tape's gradients with finite differences. Gives True, or raises `pullback.GradientError`.

    The error names the input and the first launch that disagrees.

    compute: launches the kernels that work out `loss`. It is called many times, each from the present contents of all
        fields and with the same random numbers. Fields and gradients end as they began.
    inputs: the fields to vary. The default is all that have a gradient.
    step, tolerance: relative to the size of an input and of its derivative. The defaults suit f32 and f64.
    """
    if not callable(compute):
        raise TypeError(f"compute is {compute!r} but must be a function that launches the kernels")
    storage = _storage_of("loss", loss)
    storage.suggest_name("loss")
    fields = [each.use() for each in _storages_of("inputs", inputs)]
    context = storage.context
    with context.runtime as runtime, _torch_cuda.in_stream_order(runtime):
        outer, context.lender = context.lender, _mode_lenders.ModeLender(runtime)
        runtime.wants_gradients = bool(context.infer_grad)
        try:
            runtime.gradcheck(compute, storage.use(), fields, step, tolerance)
        finally:
            context.lender, runtime.wants_gradients = outer, False
            # It has put back arrays whose owners' streams may be unknown.
            runtime.wait()
    return True


def clear_all_gradients() -> None:
    """Zeroes the gradient of every field and ndarray. Those of tensors are PyTorch's to clear."""
    _state.context().runtime.clear_gradients()


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> NoReturn:
    raise _errors.missing_attribute("ti.ad", name, __all__)


_inner_modules.attach(__name__)
