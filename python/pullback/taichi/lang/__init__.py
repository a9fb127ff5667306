"""Those of Taichi's internal names that programs reach for: `ti.lang`. The public ones are here too."""

import typing as _typing

import pullback.taichi as _ti
from pullback.taichi import _inner_modules
from pullback.taichi._base import _errors
from pullback.taichi.lang import enums, exception, impl, misc, ops, util
from pullback.taichi.lang.misc import is_extension_supported

__all__ = ["enums", "exception", "impl", "is_extension_supported", "misc", "ops", "util"]

_inner_modules.attach(__name__)


def __getattr__(name: str) -> _typing.Any:
    if name.startswith("_") or not hasattr(_ti, name):
        raise _errors.missing_attribute("ti.lang", name)
    return getattr(_ti, name)
