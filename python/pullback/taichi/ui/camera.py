"""Where a scene is seen from."""

from __future__ import annotations

import dataclasses
import enum
import math
import time
from typing import Any, Protocol

import numpy as np

from pullback._core import InvalidArgument
from pullback.taichi._display._images import Pixels
from pullback.taichi._values._matrix import Vector
from pullback.taichi.ui._arguments import number, numbers
from pullback.taichi.ui._shapes import Lens

__all__ = ["Camera", "ProjectionMode", "make_camera"]

# Speeds are for a frame of this length, in seconds. After a long wait, as for a compilation, the camera must not leap.
_FRAME, _LONGEST_STEP = 1 / 60, 0.25
_STEEPEST = 0.99 * math.pi / 2


class ProjectionMode(enum.Enum):
    Perspective = 0
    Orthogonal = 1


class _Controls(Protocol):
    def is_pressed(self, *keys: str) -> bool: ...
    def get_cursor_pos(self) -> tuple[float, float]: ...


def _point(name: str, **coordinates: Any) -> Any:
    for axis, value in coordinates.items():
        number(f"{name}: {axis}", value)
    # A tracked number stays one, since the program can read it back.
    return Vector([value * 1.0 for value in coordinates.values()])


def _unit(vector: Pixels) -> Pixels:
    return np.asarray(vector / (np.linalg.norm(vector) or 1))


class Camera:
    """It starts at the origin and looks along z, with y up."""

    def __init__(self) -> None:
        self._lens = Lens()
        self._tracked_at: float | None = None
        self._cursor: tuple[float, float] | None = None
        self.position(0, 0, 0)
        self.lookat(0, 0, 1)
        self.up(0, 1, 0)

    def position(self, x: float, y: float, z: float) -> None:
        self.curr_position = _point("position", x=x, y=y, z=z)

    def lookat(self, x: float, y: float, z: float) -> None:
        self.curr_lookat = _point("lookat", x=x, y=y, z=z)

    def up(self, x: float, y: float, z: float) -> None:
        self.curr_up = _point("up", x=x, y=y, z=z)

    def projection_mode(self, mode: ProjectionMode) -> None:
        if not isinstance(mode, ProjectionMode):
            raise InvalidArgument(f"mode is {mode!r} but must be ti.ui.ProjectionMode.Perspective or Orthogonal")
        self._lens.is_orthogonal = mode is ProjectionMode.Orthogonal

    def fov(self, fov: float) -> None:
        """The vertical angle of a perspective, in degrees."""
        self._lens.fov = number("fov", fov)

    def left(self, left: float) -> None:
        self._lens.left = number("left", left)

    def right(self, right: float) -> None:
        self._lens.right = number("right", right)

    def top(self, top: float) -> None:
        """As in Taichi, this is the height that an orthogonal view has at the lower edge of the window."""
        self._lens.top = number("top", top)

    def bottom(self, bottom: float) -> None:
        self._lens.bottom = number("bottom", bottom)

    def z_near(self, z_near: float) -> None:
        self._lens.near = number("z_near", z_near)

    def z_far(self, z_far: float) -> None:
        self._lens.far = number("z_far", z_far)

    def get_view_matrix(self) -> Pixels:
        """As in Taichi it is for row vectors: `[x, y, z, 1] @ view @ projection`."""
        # `float` tells a tape that the matrix has lost the derivative of a tracked position.
        pose = ([float(each) for each in vector] for vector in (self.curr_position, self.curr_lookat, self.curr_up))
        return _view(*map(np.array, pose)).T.astype(np.float32)

    def get_projection_matrix(self, aspect: float) -> Pixels:
        """For row vectors, and a window whose width is `aspect` times its height."""
        if not (ratio := number("aspect", aspect)) > 0:
            raise InvalidArgument(f"aspect is {aspect!r} but must be positive")
        return self._checked_lens().matrix(ratio).T.astype(np.float32)

    def track_user_inputs(
        self,
        window: _Controls,
        movement_speed: float = 1.0,
        yaw_speed: float = 2.0,
        pitch_speed: float = 2.0,
        hold_key: str | None = None,
    ) -> None:
        """W, A, S, D, E and Q move it. The mouse turns it, but only while `hold_key` is down if one is given."""
        now, cursor = time.monotonic(), window.get_cursor_pos()
        elapsed = 0.0 if self._tracked_at is None else min(now - self._tracked_at, _LONGEST_STEP)
        turn = np.subtract(cursor, self._cursor or cursor) * (hold_key is None or window.is_pressed(hold_key))
        self._tracked_at, self._cursor = now, cursor

        position, target, up = self._pose()
        front, up = _unit(target - position), _unit(up)
        right = _unit(np.cross(front, up))
        keys = {"w": front, "s": -front, "d": right, "a": -right, "e": up, "q": -up}
        if pressed := [direction for key, direction in keys.items() if window.is_pressed(key)]:
            step = np.sum(pressed, 0) * number("movement_speed", movement_speed) * elapsed / _FRAME
            position, target = position + step, target + step
            self.position(*position.tolist())
            self.lookat(*target.tolist())
        if turn.any():
            yaw = turn[0] * number("yaw_speed", yaw_speed)
            pitch = math.asin(np.clip(front @ up, -1, 1)) + turn[1] * number("pitch_speed", pitch_speed)
            pitch = min(max(pitch, -_STEEPEST), _STEEPEST)
            level = math.cos(yaw) * np.cross(up, right) + math.sin(yaw) * right
            front = math.cos(pitch) * level + math.sin(pitch) * up
            self.lookat(*(position + front * np.linalg.norm(target - position)).tolist())

    def _pose(self) -> list[Pixels]:
        return [np.array(numbers(name, getattr(self, name))) for name in ("curr_position", "curr_lookat", "curr_up")]

    def _checked_lens(self) -> Lens:
        lens = self._lens
        if lens.near == lens.far:
            raise InvalidArgument(f"the camera's z_near and z_far are both {lens.near} but must differ")
        if lens.is_orthogonal and (lens.left == lens.right or lens.top == lens.bottom):
            raise InvalidArgument("the camera's left and right must differ, and so must its top and bottom")
        if not lens.is_orthogonal and not 0 < abs(lens.fov) < math.inf:
            raise InvalidArgument(f"the camera's fov is {lens.fov} but must be an angle in degrees, such as 45")
        return dataclasses.replace(lens)

    def _snapshot(self) -> tuple[Pixels, Lens]:
        return _view(*self._pose()), self._checked_lens()


def _view(position: Pixels, target: Pixels, up: Pixels) -> Pixels:
    back = _unit(position - target)
    right = _unit(np.cross(up, back))
    if not right.any():
        # It looks straight up or down, so any direction will do.
        right = _unit(np.cross(np.eye(3)[np.abs(back).argmin()], back))
    matrix = np.eye(4)
    matrix[:3, :3] = right, np.cross(back, right), back
    matrix[:3, 3] = -matrix[:3, :3] @ position
    return matrix


def make_camera() -> Camera:
    return Camera()
