"""Errors under Taichi's names, and the refusal of what Pullback lacks."""

from collections.abc import Iterable
from typing import NoReturn

from pullback._core import Error, Unsupported
from pullback.taichi._base import _missing_names

_PLACES_AT_EACH_END = 4


class TaichiCompilationError(Error):
    """A kernel cannot be compiled. The message shows the line, and the calls that led to it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self._places: list[str] = []

    def __str__(self) -> str:
        places = self._places[::-1]
        if len(places) > 3 * _PLACES_AT_EACH_END:
            hidden = slice(_PLACES_AT_EACH_END, -_PLACES_AT_EACH_END)
            places[hidden] = [f"  ... {len(places[hidden])} more calls ..."]
        return "\n".join([super().__str__(), *places])


class TaichiSyntaxError(TaichiCompilationError):
    """A construct that kernels do not allow, or that Pullback does not support."""


class TaichiNameError(TaichiCompilationError, NameError):
    """A name that is not defined at this point of a kernel."""


class TaichiTypeError(TaichiCompilationError, TypeError):
    """A value of the wrong type or shape in a kernel."""


class TaichiIndexError(TaichiCompilationError, IndexError):
    """A static index out of range, or the wrong number of indices."""


class MissingFeature(Unsupported):
    """Part of Taichi that Pullback does not have."""

    def __init__(self, feature: str, cure: str = "") -> None:
        super().__init__(f"Pullback does not support {feature} yet" + (f"; {cure}" if cure else ""))


def unsupported(feature: str, cure: str = "") -> NoReturn:
    raise MissingFeature(feature, cure)


def missing_attribute(owner: str, name: str, known: Iterable[str] = ()) -> AttributeError:
    """An AttributeError, so that `hasattr` still works as a test for a feature."""
    return AttributeError(_missing_names.explain(owner, name, known))


def as_compilation_error(error: Exception) -> TaichiCompilationError:
    if isinstance(error, TaichiCompilationError):
        return error
    if isinstance(error, NameError):
        return TaichiNameError(str(error))
    if isinstance(error, RecursionError):
        return TaichiSyntaxError("this nests too deeply for Python's recursion limit; split it into several statements")
    if isinstance(error, Unsupported):
        return TaichiSyntaxError(str(error))
    if isinstance(error, TypeError | ValueError):
        return TaichiTypeError(str(error))
    if isinstance(error, IndexError):
        return TaichiIndexError(str(error))
    if isinstance(error, AttributeError | Error):
        return TaichiCompilationError(str(error))
    return TaichiCompilationError(f"{type(error).__name__}: {error}")
