"""Whether a tensor's `.grad` holds a seed or what an earlier tape left.

PyTorch tells only that `.grad` has changed, so its numbers are compared with a copy of that tape's result.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
import weakref
from typing import Any

from pullback import _core
from pullback.taichi._base._torch_autograd import gradient_of


@dataclasses.dataclass
class _Result:
    gradient: weakref.ref[Any]
    version: int
    numbers: Any
    had_seed: bool


@functools.cache
def _results() -> Any:
    return importlib.import_module("torch.utils.weak").WeakTensorKeyDictionary()


def _is_rescaled(new: Any, old: Any) -> bool:
    """By one factor, or by clamping."""
    peak = old.abs().argmax()
    factor, bound = new.flatten()[peak] / old.flatten()[peak], new.abs().max()
    slack = 64 * sys.modules["torch"].finfo(new.dtype).eps * bound
    return bool((new - factor * old).abs().max() <= slack or new.equal(old.clamp(new.min(), new.max())))


def is_new(tensor: Any) -> bool:
    """Whether its `.grad` is other than a tape left it."""
    gradient, result = gradient_of(tensor), _results().get(tensor)
    return result is None or result.gradient() is not gradient or result.version != gradient._version


def holds_seed(name: str, tensor: Any) -> bool:
    """For a new `.grad` of a tensor that the tape writes. In any other, a seed has nowhere to go."""
    gradient, result = gradient_of(tensor), _results().get(tensor)
    if not gradient.any():
        return False
    if result is None or result.numbers.shape != gradient.shape:
        return True
    new, old = gradient.detach(), result.numbers.to(gradient.device)
    is_same = result.gradient() is gradient
    if not (new.bool() & old.bool()).any():
        return True
    # Among equal numbers, a seed looks like a rescaling.
    is_telling = old.min() != old.max()
    is_rescaled = _is_rescaled(new, old)
    if not result.had_seed and is_rescaled and (is_same or is_telling):
        return False
    if not is_same and not (is_rescaled and is_telling and not new.equal(old)):
        return True
    if result.had_seed and (new.equal(old) or not is_rescaled):
        return True
    raise _core.GradientError(
        f"{name}.grad was changed while it held an earlier tape's result, and this tape writes {name}, so it cannot "
        f"tell seeds from that result; set {name}.grad to None first, and assign a new tensor to seed it"
    )


def note_result(tensor: Any, had_seed: bool) -> None:
    gradient = gradient_of(tensor)
    _results()[tensor] = _Result(weakref.ref(gradient), gradient._version, gradient.detach().clone(), had_seed)
