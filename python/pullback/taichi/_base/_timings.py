"""What `ti.init(kernel_profiler=True)` records."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from pullback import _core


class Timings:
    """The seconds that each launch took. A kernel's reverse has the row `name.grad`, and its tangent `name.dual`."""

    def __init__(self, options: _core.Options) -> None:
        """Those of the runtime that is about to be opened."""
        self._profile = _core.Profile(options)
        self._rows: dict[str, list[float]] = {}
        self.forward_modes = 0

    def rows(self) -> dict[str, list[float]]:
        """Within a turn."""
        for name, is_reverse, seconds in self._profile.take():
            self._rows.setdefault(f"{name}.grad" if is_reverse else name, []).append(seconds)
        return self._rows

    @contextlib.contextmanager
    def launch(self, runtime: _core.Runtime, name: str, reverse: bool) -> Iterator[None]:
        """Around one that Python makes, which counts as a whole."""
        rows = self.rows()
        runtime.wait()
        start = time.perf_counter()
        try:
            yield
            runtime.wait()
        finally:
            self._profile.take()
        suffix = ".grad" if reverse else ".dual" if self.forward_modes else ""
        rows.setdefault(name + suffix, []).append(time.perf_counter() - start)
