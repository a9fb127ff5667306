"""The floats and arrays that a program had before it stripped a value, which therefore cannot be made from that."""

from __future__ import annotations

import collections
import itertools
import os
import types
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np
import numpy.typing as npt

from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._base._torch_autograd import base_of, memory_of
from pullback.taichi._tracking import _sites

# They bound the cost for each tape. What lies beyond them is merely not known.
_MAX_OBJECTS = 4000
_MAX_MEMBERS = 1000
_MAX_COPIED_BYTES = 8 << 20

_SEQUENCES = (list, tuple, collections.deque)
_LIBRARIES = os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(np.__file__))


def root_of(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def identity_of(value: Any) -> int:
    """Equal for arrays and tensors that are views of one block of memory."""
    if isinstance(value, np.ndarray):
        value = root_of(value)
        if not is_tensor(value.base):
            return int(value.__array_interface__["data"][0])
        value = value.base
    return (is_tensor(value) and memory_of(value)) or id(value)


def is_library(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_LIBRARIES)


def _is_users(module: object) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return (
        isinstance(file, str)
        and not file.startswith(_LIBRARIES)
        and not _sites.package_of(module).startswith("pullback")
    )


def members_of(value: object) -> Iterable[object] | None:
    """Of a list, a dict, a vector and the like. A live view of an element has none of its own."""
    if isinstance(value, _SEQUENCES):
        return value
    if isinstance(value, dict):
        return value.values()
    if type(value).__module__.startswith("pullback.taichi._values") and hasattr(type(value), "__slots__"):
        own = next(
            (object.__getattribute__(value, name) for name in ("_entries", "_members") if hasattr(type(value), name)),
            None,
        )
        return members_of(own)
    return None


def _parts_of(value: object) -> Iterable[object]:
    if (members := members_of(value)) is not None:
        return members
    if isinstance(value, types.FunctionType):
        return (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), value.__code__.co_consts)
    if isinstance(value, types.ModuleType):
        return vars(value).values() if _is_users(value) else ()
    if isinstance(value, type):
        return () if value.__module__.startswith(("pullback", "builtins", "torch", "numpy")) else vars(value).values()
    if type(value).__dictoffset__ == 0 or type(value).__module__.startswith("pullback."):
        return ()
    return (*object.__getattribute__(value, "__dict__").values(), type(value))


def _version_of(tensor: Any) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


class Known:
    def __init__(self, frame: FrameType | None) -> None:
        # By id. Keeping them stops another object from getting it.
        self._objects: dict[int, object] = {}
        self._contents: dict[int, bytes] = {}
        # By the id of a base, itself and its version.
        self._tensors: dict[int, tuple[weakref.ref[Any], int | None]] = {}
        # By id, of the lists that are too long to go through.
        self._lengths: dict[int, int] = {}
        self._room = _MAX_COPIED_BYTES
        # Where the program was.
        self.lines: list[tuple[types.CodeType, int]] = []
        pending: collections.deque[object] = collections.deque()
        for each in itertools.islice(_sites.user_frames(frame), 32):
            self.lines.append((each.f_code, each.f_lineno))
            if not is_library(each.f_code):
                pending += (each.f_code.co_consts, *each.f_locals.values(), each.f_globals)
        for _ in range(_MAX_OBJECTS):
            if not pending:
                break
            if id(value := pending.popleft()) not in self._objects:
                if type(value) in (float, int, str):
                    self._objects[id(value)] = value
                    continue
                self.add(value)
                if isinstance(value, list | tuple) and len(value) > _MAX_MEMBERS:
                    self._lengths[id(value)] = len(value)
                pending += itertools.islice(_parts_of(value), _MAX_MEMBERS)

    def add(self, value: Any) -> None:
        if is_tensor(value):
            base = base_of(value)
            self._tensors[id(base)] = weakref.ref(base), _version_of(base)
            return
        self._objects[id(value)] = value
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            root = self._objects[id(root_of(value))] = root_of(value)
            if id(root) not in self._contents and root.flags.forc and root.nbytes <= self._room:
                self._contents[id(root)] = root.tobytes("A")
                self._room -= root.nbytes

    def existed(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return id(root_of(value)) in self._objects
        if isinstance(value, float) or not is_tensor(value):
            return id(value) in self._objects
        base = base_of(value)
        return id(base) in self._tensors and self._tensors[id(base)][0]() is base

    def is_long_table(self, value: Any) -> bool:
        return id(value) in self._lengths and self._lengths[id(value)] == len(value)

    def has_changed(self, value: Any) -> bool:
        """Of an array or a tensor that existed."""
        if not isinstance(value, np.ndarray):
            return is_tensor(value) and self._tensors[id(base_of(value))][1] != _version_of(value)
        root = root_of(value)
        if id(root) not in self._contents:
            return False
        offset = value.__array_interface__["data"][0] - root.__array_interface__["data"][0]
        before = np.ndarray(value.shape, value.dtype, self._contents[id(root)], offset, value.strides)
        return before.tobytes() != value.tobytes()
