"""What is known of the functions that a user's expression calls."""

from __future__ import annotations

import ast
import builtins
import math

import numpy as np

from pullback.taichi._tracking._sites import UNKNOWN, package_of

DISPLAY_PACKAGES = (
    "pullback.taichi._display",
    "matplotlib",
    "PIL",
    "cv2",
    "imageio",
    "logging",
    "tqdm",
    "pprint",
    "json",
)

# Their results are text, integers or truth values.
_WITHOUT_FLOATS = {
    id(getattr(module, name))
    for module, names in (
        (builtins, "print str repr format int bool len range isinstance any all"),
        (math, "isnan isinf isfinite isclose floor ceil trunc"),
        (np, "isnan isinf isfinite isclose allclose array_equal argmin argmax argsort any all"),
    )
    for name in names.split()
}
_FOLLOWING = {
    id(getattr(builtins, name)) for name in "abs min max sum list tuple zip enumerate sorted reversed".split()
}
_CHANGING_METHODS = ("fill", "append", "extend", "insert", "put")
USING_FILES = frozenset(
    "save savez savez_compressed savetxt tofile dump load loadtxt genfromtxt fromfile frombuffer memmap".split()
)
_WRITING = {id(getattr(np, name)) for name in "copyto put place putmask put_along_axis fill_diagonal".split()}


def cuts(function: object) -> bool:
    """Whether its result rightly has no derivative."""
    return id(function) in _WITHOUT_FLOATS or (follows(function) and getattr(function, "__name__", "") == "constant")


def shows(function: object) -> bool:
    """Whether its arguments end on a screen or in a log."""
    return function is not UNKNOWN and package_of(function).startswith(DISPLAY_PACKAGES)


def follows(function: object) -> bool:
    """Whether its result keeps the derivatives of its arguments."""
    return id(function) in _FOLLOWING or (
        function is not UNKNOWN and package_of(function).startswith("pullback.taichi")
    )


def written_arguments(function: object, call: ast.Call) -> list[ast.expr]:
    """The arrays that a call is seen to change, a method's own included."""
    written = [keyword.value for keyword in call.keywords if keyword.arg == "out"]
    if isinstance(function, np.ufunc):
        written += call.args[function.nin :]
    if isinstance(call.func, ast.Attribute) and (call.func.attr.endswith("_") or call.func.attr in _CHANGING_METHODS):
        written.append(call.func.value)
    return written + (call.args[:1] if id(function) in _WRITING else [])


def is_pure(function: object) -> bool:
    """Whether it works its result out from its arguments alone, and keeps none of them."""
    if function is float or function is round or isinstance(function, np.ufunc) or id(function) in _FOLLOWING:
        return True
    if function is UNKNOWN or id(function) in _WRITING or getattr(function, "__name__", "") in USING_FILES:
        return False
    owner = getattr(function, "__self__", None)
    package = package_of(function if owner is None else owner)
    return package.partition(".")[0] in ("math", "random", "numpy") or package in ("torch", "torch.functional")
