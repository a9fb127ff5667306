"""After `float()`, `math.sqrt` or `to_numpy` has stripped a value of its derivative, any plain float or array that the
program hands to the tape or forward mode may be the result. Unless it can be cleared, it is an error for the loss to
depend on it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pullback import _core
from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._tracking import _escapes, _sites
from pullback.taichi._tracking._known import Known, root_of
from pullback.taichi._tracking._origins import Evidence, Origin, Origins
from pullback.taichi._tracking._sites import Site

_NUMBER_CURE = "Keep the derivative with Python's operators and ti. functions, such as ti.sqrt for math.sqrt"
_ARRAY_CURE = "Do that work in a kernel, on a field or a ti.ndarray"


class Suspicion:
    """From the first stripping until the mode ends."""

    def __init__(self) -> None:
        self.evidence = Evidence(Known(_sites.caller()))
        self._known, self._tainted = self.evidence.known, self.evidence.tainted
        # What was stripped and where, and the cure. The latest is the likeliest.
        self._latest = ("", "", "")
        self._values: set[float] = set()

    def note(self, what: str, value: float | None, holders: list[object]) -> None:
        self._latest = what, _sites.show(_sites.caller()), _ARRAY_CURE if value is None else _NUMBER_CURE
        if (frame := _sites.caller()) and (site := Site.of(frame)):
            self.evidence.strippings.add(site.node)
        if value is not None:
            self._values.add(value)
        for holder in holders:
            if isinstance(holder, np.ndarray):
                self._tainted[id(root_of(holder))] = root_of(holder)
            if isinstance(holder, np.ndarray | list) or is_tensor(holder):
                self._tainted[id(holder)] = holder

    def clear(self, value: Any) -> None:
        """The user vouches for it."""
        self._known.add(value)

    def _origins(self) -> Origins | None:
        frame = _sites.caller()
        site = frame and Site.of(frame)
        return Origins(site, self.evidence) if site else None

    def _accuse(self, handed: str) -> str:
        what, where, cure = self._latest
        return (
            f"the loss depends on {handed} that may have been made from {what}, which has lost its derivative. {cure}; "
            "or, if the two are unrelated or the cut is meant, wrap either in ti.ad.constant(...). "
            f"The derivative is lost here:\n{where}\nand the value comes back here:\n{_sites.show(_sites.caller())}"
        )

    def judge(self, value: Any, was_handed_before: bool = False) -> str | None:
        """The error for a plain float, or None if it is cleared."""
        if self._known.existed(value) or (was_handed_before and float(value) not in self._values):
            return None
        origins = self._origins()
        return None if origins and origins.of_handover() is not Origin.DOUBTFUL else self._accuse("a plain float")

    def judge_array(self, array: Any, values: Any) -> str | None:
        """The same for an array or a tensor, whose `values` may be a NumPy view of it."""
        is_host = isinstance(values, np.ndarray)
        if id(array) in self._tainted or (is_host and id(root_of(values)) in self._tainted):
            return self._accuse("an array")
        origins = self._origins()
        if origins and origins.of_handover() is not Origin.DOUBTFUL:
            return None
        is_as_before = self._known.existed(array) and not self._known.has_changed(array)
        return None if is_as_before and not (origins and origins.saw_doubtful_store) else self._accuse("an array")

    def judge_captured(self, value: Any, name: str, kernel: str) -> str | None:
        """The same for whatever a kernel reads from Python as it compiles."""
        is_array = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if not (is_array or isinstance(value, float | np.floating)):
            return None
        is_changed = is_array and (id(root_of(value)) in self._tainted or self._known.has_changed(value))
        if self._known.existed(value) and not is_changed:
            return None
        return self._accuse(f"{name}, which kernel {kernel} captures, and")


def note_stripping(runtime: _core.Runtime, what: str, value: float | None = None, array: Any = None) -> None:
    """`value` is a number that Python has stripped. `array` is one that a kernel is about to write."""
    holders = _escapes.find_holders() if array is None else [array]
    if holders is None:
        return
    if runtime.suspicion is None:
        runtime.suspicion = Suspicion()
        # Each kernel must come by Python once more, to have what it captures judged.
        runtime.epoch += 1
    runtime.suspicion.note(what, value, holders)


def judge_array(runtime: _core.Runtime, array: Any, values: Any) -> str | None:
    suspicion = runtime.suspicion if runtime.tracks and values.dtype.kind == "f" else None
    return None if suspicion is None else suspicion.judge_array(array, values)
