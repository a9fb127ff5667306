"""What is known of the functions that a user's expression calls."""

from __future__ import annotations

import ast
import builtins
import inspect
import math
import sys
from typing import Any

import numpy as np

from pullback.taichi._tracking._sites import UNKNOWN, package_of

# What goes into these comes out as text, if at all.
TEXT_PACKAGES = ("logging", "tqdm", "pprint", "json")
# These may give it back.
DISPLAY_PACKAGES = ("pullback.taichi._display", "pullback.taichi.ui", "matplotlib", "PIL", "cv2", "imageio")
# What tells of an array and not of its numbers.
LAYOUT = ("shape", "ndim", "dtype", "device")
# The methods of fields and tensors that give their numbers without the derivative.
STRIPPING_METHODS = ("to_numpy", "to_torch", "item", "tolist", "numpy")

# Their results are text, integers or truth values.
_WITHOUT_FLOATS = {
    id(getattr(module, name)): getattr(module, name)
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
WRITING_NAMES = "copyto put place putmask put_along_axis fill_diagonal".split()
USING_FILES = frozenset(
    "save savez savez_compressed savetxt tofile dump load loadtxt genfromtxt fromfile frombuffer memmap".split()
)
_WRITING = {id(getattr(np, name)) for name in WRITING_NAMES}
CUTTING_NAMES = frozenset(("constant", "detach", *(each.__name__ for each in _WITHOUT_FLOATS.values())))


def cuts(function: object) -> bool:
    """Whether its result rightly has no derivative."""
    return id(function) in _WITHOUT_FLOATS or (follows(function) and getattr(function, "__name__", "") == "constant")


def makes_text(function: object) -> bool:
    return function is not UNKNOWN and package_of(function).startswith(TEXT_PACKAGES)


def shows(function: object) -> bool:
    """Whether its arguments go to a screen or a picture, and perhaps into its result."""
    return function is not UNKNOWN and package_of(function).startswith(DISPLAY_PACKAGES)


def is_of_torch(function: Any) -> bool:
    """Whether it is an operator of PyTorch, or a network of its own layers alone."""
    if not package_of(function).startswith("torch") or getattr(function, "__name__", "") in USING_FILES:
        return False
    if isinstance(function, sys.modules["torch"].nn.Module):
        return all(package_of(type(each)).startswith("torch.nn") for each in function.modules())
    return package_of(function) in ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn")


def follows(function: object) -> bool:
    """Whether its result keeps the derivatives of its arguments."""
    return id(function) in _FOLLOWING or (
        function is not UNKNOWN and package_of(function).startswith("pullback.taichi")
    )


def passes_on(function: object) -> bool:
    """Whether all the numbers that a call of it hands to a mode come from its arguments and its object."""
    if type(function).__module__.startswith("pullback.") or hasattr(type(function), "forward"):
        return True
    is_of_library = package_of(function).startswith(("pullback.", "numpy", "torch"))
    return is_of_library or is_pure(function) or inspect.ismethoddescriptor(function)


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
    return package.partition(".")[0] in ("math", "random", "numpy") or is_of_torch(function)
