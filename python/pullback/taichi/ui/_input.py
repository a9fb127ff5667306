"""What a window learns from its user."""

from __future__ import annotations

import collections
import dataclasses

from pullback._core import InvalidArgument
from pullback.taichi.ui.constants import PRESS, RELEASE


@dataclasses.dataclass(frozen=True)
class Event:
    type: str
    key: str


class Input:
    def __init__(self) -> None:
        self.pressed: set[str] = set()
        self.cursor = 0.0, 0.0
        # Bounded, for programs that never read events.
        self._events: collections.deque[Event] = collections.deque(maxlen=1024)

    def post(self, key: str, is_down: bool) -> None:
        (self.pressed.add if is_down else self.pressed.discard)(key)
        self._events.append(Event(PRESS if is_down else RELEASE, key))

    def take(self, tag: str | None, most: int | None = None) -> list[Event]:
        """Events of another kind stay."""
        if tag not in (None, PRESS, RELEASE):
            raise InvalidArgument(f"tag is {tag!r} but must be ti.ui.PRESS, ti.ui.RELEASE or None")
        taken = [event for event in self._events if tag in (None, event.type)][:most]
        for event in taken:
            self._events.remove(event)
        return taken
