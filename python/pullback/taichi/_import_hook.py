"""Makes `taichi` and its submodules import as those of `pullback.taichi`."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

import pullback.taichi
from pullback.taichi._base import _missing_names


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("taichi.") or name.startswith("taichi.examples."):
            return None
        if name == "taichi.examples":
            # These are scripts like any other, which some users import. They come from Taichi, if it is installed.
            real = PathFinder.find_spec("taichi")
            return real and PathFinder.find_spec(name, real.submodule_search_locations)
        if f"pullback.{name}" not in sys.modules and importlib.util.find_spec(f"pullback.{name}") is None:
            raise ModuleNotFoundError(_missing_names.explain("ti", name.removeprefix("taichi.")), name=name)
        return ModuleSpec(name, self)

    def exec_module(self, module: types.ModuleType) -> None:
        # The import gives what is left here. A second copy of the module would have classes and state of its own.
        sys.modules[module.__name__] = importlib.import_module(f"pullback.{module.__name__}")


def install() -> None:
    sys.meta_path.insert(0, _Alias())
    sys.modules["taichi"] = pullback.taichi
