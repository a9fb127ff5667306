"""The profiler's reports on compilation and memory."""

import math

from pullback.taichi._base import _state


def print_scoped_profiler_info() -> None:
    """Prints the time that kernels have taken to compile."""
    print(f"{_state.context().compile_seconds:.3f} s compiling kernels")


def clear_scoped_profiler_info() -> None:
    _state.context().compile_seconds = 0.0


def print_memory_profiler_info() -> None:
    """Prints the size of each dense field and array, the largest first. A gradient or a dual takes as much again."""
    rows = [
        (math.prod(storage.lengths + storage.element_shape) * storage.dtype._numpy().itemsize, storage.name)
        for storage in list(_state.context().storages)
        if storage._core is not None and storage.sparse is None
    ]
    print(f"{'bytes':>14}  field")
    for size, name in [*sorted(rows, reverse=True), (sum(size for size, _ in rows), "all dense fields")]:
        print(f"{size:14}  {name}")
