"""After `float()`, `math.sqrt` or `to_numpy` has stripped a value of its derivative, any plain float or array that the
program hands to the tape or forward mode may be the result. Unless it can be cleared, it is an error for the loss to
depend on it.
"""

from __future__ import annotations

import contextlib
import sys
from types import FrameType
from typing import Any

import numpy as np

from pullback import _core
from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._tracking import _escapes, _sites
from pullback.taichi._tracking._known import Known, identity_of, is_library
from pullback.taichi._tracking._origins import Evidence, Origins
from pullback.taichi._tracking._sites import Site

NUMBER_CURE = "Keep the derivative with Python's operators and ti. functions, such as ti.sqrt for math.sqrt"
ARRAY_CURE = "Do that work in a kernel, on a field or a ti.ndarray"
_NOTHING = contextlib.nullcontext()


def _unwatched() -> Any:
    """To look at a tensor must not count as a use of it."""
    torch = sys.modules.get("torch")
    return _NOTHING if torch is None else torch._C.DisableTorchFunction()


class Suspicion:
    """From the first stripping until the mode ends."""

    def __init__(self) -> None:
        with _unwatched():
            self.evidence = Evidence(Known(_sites.caller()))
        self._known = self.evidence.known
        # What was stripped and where, and the cure. The latest is the likeliest.
        self._latest = "", ("", 0), ""
        self._values: set[float] = set()

    def note(self, what: str, cure: str, frame: FrameType | None, value: float | None) -> None:
        self._latest = what, _sites.line_of(frame), cure
        if value is not None:
            self._values.add(value)
        self.note_place(frame)

    def note_place(self, frame: FrameType | None) -> None:
        if frame and (place := _sites.place_of(frame)) and place.node not in self.evidence.strippings:
            self.evidence.strippings.add(place.node)
            callers = (_sites.place_of(each) for each in _sites.user_frames(frame) if not is_library(each.f_code))
            self.evidence.spread.add(place.node, [place.source, *(each.source for each in callers if each)])

    def taint(self, holder: object) -> None:
        """It holds a stripped value, whatever the source or its bits may suggest."""
        with _unwatched():
            self.evidence.tainted[identity_of(holder)] = holder

    def clear(self, value: Any) -> None:
        """It is a constant."""
        with _unwatched():
            self._known.add(value)

    def is_known(self, value: Any) -> bool:
        """Whether a float or a tensor is cleared without a look at the source."""
        return self._known.existed(value) and not (self.evidence.is_tainted(value) or self._known.has_changed(value))

    def accuse(self, handed: str) -> str:
        what, line, cure = self._latest
        return (
            f"the loss depends on {handed} that may have been made from {what}, which has lost its derivative. {cure}; "
            "or, if the two are unrelated or the cut is meant, wrap either in ti.ad.constant(...). "
            f"The derivative is lost here:\n{_sites.show(line)}\nand the value comes back here:\n{_sites.show()}"
        )

    def judge(self, value: Any, receiver: str = "", was_handed_before: bool = False) -> str | None:
        """The error for a plain float, or None if it is cleared."""
        if self._known.existed(value) and id(value) not in self.evidence.tainted:
            return None
        is_as_before = was_handed_before and float(value) not in self._values
        if (site := Site.of(_sites.caller())) is None:
            is_cleared = is_as_before
        else:
            origins = Origins(site, self.evidence)
            with _unwatched():
                is_cleared = (is_as_before and not origins.is_accused()) or origins.is_cleared()
        return None if is_cleared else self.accuse("a plain float" + (receiver and f" for {receiver}"))

    def judge_array(self, array: Any, receiver: str = "") -> str | None:
        """The same for an array or a tensor."""
        with _unwatched():
            is_cleared = not self.evidence.is_tainted(array) and self._clears_array(array)
        return None if is_cleared else self.accuse("an array" + (receiver and f" for {receiver}"))

    def _clears_array(self, array: Any) -> bool:
        site = Site.of(_sites.caller())
        origins = site and Origins(site, self.evidence)
        if origins and origins.is_cleared():
            return True
        return self.is_known(array) and not (origins and origins.saw_doubtful_store)

    def judge_captured(self, value: Any, name: str, kernel: str) -> str | None:
        """The same for whatever a kernel reads from Python as it compiles."""
        is_array = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if not (is_array or isinstance(value, float | np.floating)):
            return None
        if self.is_known(value) and not (is_array and self.evidence.spread.may_have_changed_name(name)):
            return None
        return self.accuse(f"{name}, which kernel {kernel} captures, and")


def suspicion_of(runtime: _core.Runtime) -> Suspicion:
    if runtime.suspicion is None:
        runtime.suspicion = Suspicion()
        # Each kernel must come by Python once more, to have what it captures judged.
        runtime.epoch += 1
    suspicion: Suspicion = runtime.suspicion
    return suspicion


def note_stripping(runtime: _core.Runtime, what: str, cure: str = ARRAY_CURE, value: float | None = None) -> None:
    """Python is about to get a value without its derivative."""
    if (found := _escapes.find_holders()) is None:
        return
    suspicion, (frame, holders) = suspicion_of(runtime), found
    suspicion.note(what, cure, frame, value)
    for holder in holders:
        if isinstance(holder, np.ndarray | list) or is_tensor(holder):
            suspicion.taint(holder)


def note_stripped(runtime: _core.Runtime, what: str, holder: object) -> None:
    """It holds such a value, or is about to."""
    suspicion = suspicion_of(runtime)
    suspicion.note(what, ARRAY_CURE, _sites.caller(), None)
    suspicion.taint(holder)


def judge_array(runtime: _core.Runtime, array: Any, values: Any, receiver: str = "") -> str | None:
    """`values` is the array itself, or a view of a tensor."""
    suspicion = runtime.suspicion if runtime.tracks and values.dtype.kind == "f" else None
    return None if suspicion is None else suspicion.judge_array(array, receiver)
