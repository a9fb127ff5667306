"""What the fields held at earlier calls.

A derivative runs its function again, maybe after the program has changed a field. JAX does not say when it is done
with a call, so the old values of changed fields are kept within a budget, and the oldest are dropped.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import weakref
from collections.abc import Iterator

from pullback import _core
from pullback.taichi._base import _state

_MAX_BYTES = 64 << 20
_MAX_ERAS = 4096

_eras = itertools.count()


class Past:
    """Calls between which no field changes belong to one *era*."""

    def __init__(self, runtime: _core.Runtime) -> None:
        self._runtime = runtime
        self.era = next(_eras)
        self._present: _core.Moment | None = None
        self._ended: collections.deque[tuple[int, _core.Moment]] = collections.deque()
        self._bytes = 0

    def _end_era(self, moment: _core.Moment) -> None:
        self._ended.append((self.era, moment))
        self._bytes += moment.bytes
        self.era = next(_eras)
        while self._bytes > _MAX_BYTES or len(self._ended) > _MAX_ERAS:
            self._bytes -= self._ended.popleft()[1].bytes

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Around a call, which puts back what it changes."""
        if (moment := self._present) is not None:
            self._present = None
            moment.close()
            if moment.has_passed:
                self._end_era(moment)
        try:
            yield
        finally:
            self._present = _core.Moment(self._runtime, _MAX_BYTES)

    def return_to(self, era: int) -> None:
        """As far as it still can."""
        for _, moment in itertools.takewhile(lambda ended: ended[0] >= era, reversed(self._ended)):
            moment.restore(self._runtime)


_pasts: weakref.WeakKeyDictionary[_state.Context, Past] = weakref.WeakKeyDictionary()


def past_of(context: _state.Context) -> Past:
    if context not in _pasts:
        _pasts[context] = Past(context.runtime)
    return _pasts[context]
