"""The `.grad` of a float16 tensor is too narrow to sum in. Kernels work on a float32 twin, of which it is a rounding.

The twin lives as long as that `.grad`, so what many launches add is rounded once too.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from typing import Any


@dataclasses.dataclass
class _Twin:
    numbers: Any
    # That of the `.grad`, when the two last agreed.
    version: int


@functools.cache
def _twins() -> Any:
    return importlib.import_module("torch.utils.weak").WeakTensorKeyDictionary()


def is_half(tensor: Any) -> bool:
    return tensor.dtype is sys.modules["torch"].float16


def twin_of(gradient: Any) -> Any:
    """With whatever has been written to `gradient` since."""
    given = gradient.detach()
    twin = _twins().get(gradient)
    if twin is None or twin.numbers.shape != given.shape:
        twin = _twins()[gradient] = _Twin(given.float().contiguous(), gradient._version)
    elif twin.version != gradient._version:
        twin.numbers.copy_(given)
        twin.version = gradient._version
    else:
        # A write through `.data` or NumPy leaves the version alone.
        twin.numbers.copy_(twin.numbers.where(twin.numbers.half() == given, given))
    return twin.numbers


def round_twin_into(gradient: Any) -> None:
    """Like a kernel's write to any other `.grad`, this leaves its version alone."""
    if (twin := _twins().get(gradient)) is not None:
        gradient.data.copy_(twin.numbers)
