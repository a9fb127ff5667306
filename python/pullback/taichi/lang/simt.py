"""`ti.simt`, under the path by which programs import it."""

import sys

from pullback.taichi.simt import block, grid, subgroup, warp

__all__ = ["block", "grid", "subgroup", "warp"]

# So that `from taichi.lang.simt.warp import ...` finds the same modules.
__path__: list[str] = []
sys.modules.update({f"{__name__}.{name}": globals()[name] for name in __all__})
