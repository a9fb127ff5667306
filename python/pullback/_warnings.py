"""Warnings, attributed to the user's code."""

import sys
import warnings
from types import FrameType


class PullbackWarning(UserWarning):
    """Something that is allowed but probably not meant, such as a chain of gradients that is cut."""

    __module__ = "pullback"


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("pullback."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, PullbackWarning, stacklevel=level)
