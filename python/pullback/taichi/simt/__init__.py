"""Block-level code: the iterations of a parallel loop as threads that share arrays and wait for each other."""

from pullback.taichi.simt import block, grid, subgroup, warp

__all__ = ["block", "grid", "subgroup", "warp"]
