"""The methods that take numbers out of a tensor, and leave its derivative behind."""

from __future__ import annotations

import functools
import sys
from typing import Any

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._tracking._suspicion import note_stripping

READING_METHODS = ("item", "tolist", "__float__")
_CURE = "Pass the tensor itself to a ti.types.ndarray() argument or to from_torch, or call detach() on it first"


def note_reading(runtime: _core.Runtime) -> None:
    note_stripping(runtime, "a number that was taken out of a tensor", _CURE)


def _watched(method: Any) -> Any:
    @functools.wraps(method)
    def read(tensor: Any) -> Any:
        context = _state.context_if_any()
        if context is not None and context.runtime.tracks and context.lender.follows(tensor):
            note_reading(context.runtime)
        return method(tensor)

    return read


@functools.cache
def _wrap(kind: type) -> None:
    for name in READING_METHODS:
        setattr(kind, name, _watched(getattr(kind, name)))


def watch_readings() -> None:
    """For tapes and forward mode. PyTorch's own hook, a function mode, would slow every operator inside them."""
    if (kind := getattr(sys.modules.get("torch"), "Tensor", None)) is not None:
        _wrap(kind)
