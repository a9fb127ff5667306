"""Keeps a custom gradient from reversing its call with other captured values than the call had."""

from __future__ import annotations

from pullback import _core
from pullback.taichi._kernels._captures import Captured


class LaunchLog:
    """Around a call, notes what its kernels have captured. The partner must find that as the call left it."""

    __slots__ = ("_launched", "_name", "_outer")

    def __init__(self, name: str) -> None:
        self._name = name
        self._launched: set[Captured] = set()

    def __enter__(self) -> None:
        self._outer = _core.exchange_launch_log(self._launched)

    def __exit__(self, *_: object) -> None:
        _core.exchange_launch_log(self._outer)
        if self._outer is not None:
            self._outer |= self._launched
        # What the call itself has changed, its partner must change back.
        self._launched = {captured for captured in self._launched if captured.hold()}

    def require_unchanged(self) -> None:
        for captured in self._launched:
            if not captured.hold():
                change = captured.changes()[0]
                file, line = change.position
                raise _core.GradientError(
                    f"{change.name}, which kernel {captured.kernel} reads at {file}:{line}, "
                    f"has changed since the call of {self._name}, so its custom gradient would see the new value. Pass "
                    f"it to {self._name} as an argument, or change it inside that call and back in its gradient"
                )
