"""Automatic differentiation."""

from types import TracebackType
from typing import Any, NoReturn

from pullback import _core
from pullback.taichi import _errors, _field, _state

__all__ = ["Tape", "clear_all_gradients"]


class Tape:
    """Records the kernels launched in a `with` block, and at its end fills in the gradients of `loss`.

    loss: a scalar field of shape () with a gradient. It is set to zero on entry.
    clear_gradients: zero all gradients on entry. Otherwise the new ones are added to them.
    retain_grad: if True, an element's `.grad` is the derivative by the value that was first read from it, so
        computed state has one. If False it is by the value on entry, as in Taichi 1.7. The default is `ti.init`'s.

    Fields hold their forward values afterwards. If the block raises, no gradients are computed.
    """

    def __init__(
        self,
        loss: _field.Field,
        clear_gradients: bool = True,
        validation: bool = False,
        grad_check: Any = None,
        *,
        retain_grad: bool | None = None,
    ) -> None:
        if not isinstance(loss, _field.Field) or loss._plane is not _core.Plane.primal:
            raise TypeError(f"loss is {loss!r} but must be a field of shape (), not an element or a gradient")
        if validation or grad_check:
            _errors.unsupported("Tape(validation=True)" if validation else "Tape(grad_check=...)")
        self._loss = loss._storage
        self._clear_gradients = bool(clear_gradients)
        self._retain_grad = self._loss.session.retain_grad if retain_grad is None else bool(retain_grad)
        self._entered = False

    def __enter__(self) -> "Tape":
        if self._entered:
            raise _core.Error("a Tape can be entered only once; make a new one for each step")
        self._loss.suggest_name("loss")
        self._loss.session.runtime.begin_tape(self._loss.use(), self._clear_gradients, self._retain_grad)
        self._entered = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._loss.session.runtime.end_tape(kind is None)


def clear_all_gradients() -> None:
    """Zeroes the gradient of every field."""
    _state.session().runtime.clear_gradients()


def __getattr__(name: str) -> NoReturn:
    raise _errors.missing_attribute("ti.ad", name)
