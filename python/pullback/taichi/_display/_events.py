"""What a GUI learns from its user."""

from __future__ import annotations

import collections
import dataclasses
import enum
from typing import Any

EXIT, MOVE, WHEEL = "WMClose", "Motion", "Wheel"
MOUSE_BUTTONS = "LMB", "MMB", "RMB"
MODIFIERS = "Shift", "Control", "Alt"


class EventType(enum.Enum):
    Move = 0
    Press = 1
    Release = 2


@dataclasses.dataclass
class Event:
    """A key or a button that went down or up, or a motion of the mouse or its wheel."""

    type: EventType | None = None
    key: str | None = None
    # Of the cursor, in the unit square.
    pos: tuple[float, float] | None = None
    # Those of Shift, Control and Alt that were down.
    modifier: list[str] | None = None
    # How far the wheel turned: 120 for a notch upwards.
    delta: tuple[int, int] = (0, 0)


class EventFilter:
    """Matches events by key, by type, or by a pair of type and key. An empty one matches all."""

    def __init__(self, *e_filter: Any) -> None:
        self._wanted = [tuple(item) if isinstance(item, list) else item for item in e_filter]

    def match(self, e: Event) -> bool:
        return not self._wanted or any(item in self._wanted for item in (e.key, e.type, (e.type, e.key)))


@dataclasses.dataclass
class WidgetValue:
    """The number that a slider or a label shows."""

    value: float


class Input:
    """Filled by a window and read by its GUI."""

    def __init__(self) -> None:
        # Bounded, for programs that never read events.
        self.events: collections.deque[Event] = collections.deque(maxlen=4096)
        self.cursor = 0.0, 0.0

    def post(self, type: EventType, key: str, delta: tuple[int, int] = (0, 0)) -> None:
        self.events.append(Event(type, key, self.cursor, delta=delta))
