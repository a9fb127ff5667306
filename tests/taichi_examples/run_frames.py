"""Runs a script without a window for some frames, and saves its fields: run_frames.py SCRIPT FRAMES OUTPUT.npz

It runs on whatever `import taichi` gives.
"""

import contextlib
import itertools
import random
import runpy
import sys
import time
from unittest import mock

import noise
import numpy as np
import taichi as ti

_DEPTH = 3


class _Finished(BaseException):
    """Ends the script, past its own handlers."""


def _arrays(name, value, depth=_DEPTH):
    """The contents of the fields and arrays that `value` is or holds, by their path."""
    if isinstance(value, ti.StructField):
        for key in value.keys:
            yield from _arrays(f"{name}.{key}", value.get_member_field(key))
    elif isinstance(value, ti.Field | ti.Ndarray):
        # A field that was never placed has nothing to compare.
        with contextlib.suppress(RuntimeError):
            yield name, value.to_numpy()
        if value.dtype in (ti.f32, ti.f64) and _has_gradient(value):
            yield f"{name}.grad", value.grad.to_numpy()
    elif isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
        yield name, value
    elif depth and isinstance(value, list | tuple):
        for k, member in enumerate(value[:16]):
            yield from _arrays(f"{name}[{k}]", member, depth - 1)
    elif depth and type(value).__module__ == "__main__" and not isinstance(value, type):
        for key, member in getattr(value, "__dict__", {}).items():
            yield from _arrays(f"{name}.{key}", member, depth - 1)


def _has_gradient(field):
    try:
        np.asarray(field.grad[(0,) * len(field.shape) or None])
    except Exception:
        return False
    return True


def main():
    script, frames, output = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    shown = itertools.count(1)

    def save(names):
        np.savez(output, **{path: array for name, value in names.items() for path, array in _arrays(name, value)})

    def count_frame():
        if next(shown) < frames:
            return
        names, frame = {}, sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_filename == script:
                names = frame.f_locals | names
        save(names)
        raise _Finished

    class Hidden(ti.GUI):
        def __init__(self, *args, **options):
            super().__init__(*args, **(options | {"show_gui": False, "fast_gui": False}))

        def show(self, file=None):
            self.frame += 1
            count_frame()

    class HiddenWindow(ti.ui.Window):
        def __init__(self, *args, **options):
            super().__init__(*args, **(options | {"show_window": False}))

        def show(self):
            self.get_image_buffer_as_numpy()
            count_frame()

    def idle_window(*args, **options):
        """Taichi's own needs Vulkan, and takes no input while it is hidden."""
        return mock.Mock(**{"show.side_effect": count_frame, "is_pressed.return_value": False})

    Hidden.__module__, HiddenWindow.__module__ = ti.GUI.__module__, ti.ui.Window.__module__
    ti.ui.Window = HiddenWindow if ti.__name__.startswith("pullback") else idle_window
    start = ti.init

    def init(arch=None, **options):
        # On one thread, atomics have one order.
        start(ti.cpu, **(options | {"cpu_max_num_threads": 1, "offline_cache": False, "print_ir": False}))

    ti.init, ti.GUI = init, Hidden
    time.time_ns = itertools.count(0, 10**8).__next__
    random.seed(0)
    np.random.seed(0)
    sys.argv[:] = [script]
    with contextlib.suppress(_Finished):
        save(runpy.run_path(script, {"_noise": noise}, "__main__"))


if __name__ == "__main__":
    main()
