"""Times frames of `ti.GUI` against Taichi's. With a display, or under `xvfb-run`, it also times them in a window."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

SIDE = 512
# What becomes of a frame. Taichi's `fast_gui` takes only fields of vectors; where it is quicker, its time counts.
ENDS = "unseen", "read", "saved", "window"
Draw = Callable[[Any], object]


def problems(ti: Any) -> Iterator[tuple[str, Draw]]:
    random = np.random.default_rng(0)
    a = random.uniform(0.05, 0.95, (200_000, 2)).astype(np.float32)
    b, c = a + random.uniform(-0.02, 0.02, (2, *a.shape)).astype(np.float32)
    colours, kinds = random.integers(1 << 24, size=len(a), dtype=np.uint32), random.integers(3, size=len(a))
    few = np.stack([a[:1000], b[:1000], c[:1000]], 1).tolist()
    yield "nothing", lambda gui: None
    yield "8,192 circles", lambda gui: gui.circles(a[:8192], 1.5, 0x068587)
    yield "200,000 circles", lambda gui: gui.circles(a, 1, colours)
    yield "9,000 from a palette", lambda gui: gui.circles(a[:9000], 1.5, 0, [255, 65280, 99], kinds[:9000])
    yield "500 large circles", lambda gui: gui.circles(a[:500], 20, colours[:500])
    yield "10,000 lines", lambda gui: gui.lines(a[:10_000], b[:10_000], 1, 0xFFFFFF)
    yield "200 long lines", lambda gui: gui.lines(a[:200], a[200:400], 2, 0xFFFFFF)
    yield "10,000 triangles", lambda gui: gui.triangles(a[:10_000], b[:10_000], c[:10_000], colours[:10_000])
    yield "1,000 arrows", lambda gui: gui.arrows(a[:1000], b[:1000] - a[:1000])
    yield "circle x 1,000", lambda gui: [gui.circle(p, 0xFF8000, 3) for p, _, _ in few]
    yield "line x 1,000", lambda gui: [gui.line(p, q, 1, 0xFF8000) for p, q, _ in few]
    yield "triangle x 1,000", lambda gui: [gui.triangle(*corners) for corners in few]
    yield "rect x 200", lambda gui: [gui.rect(p, q) for p, q, _ in few[:200]]
    yield "arrow x 200", lambda gui: [gui.arrow(p, (0.02, 0.01)) for p, _, _ in few[:200]]
    yield "text x 10", lambda gui: [gui.text(f"loss at {p[0]:.6f}", p, 20) for p, _, _ in few[:10]]

    ramp = np.add.outer(np.linspace(0, 0.5, SIDE), np.linspace(0, 0.5, SIDE))
    for dtype, channels in [("f32", 0), ("f32", 2), ("f32", 3), ("f32", 4), ("f64", 3), ("u8", 3)]:
        kind, shape = getattr(ti, dtype), (SIDE, SIDE)
        field = ti.Vector.field(channels, kind, shape) if channels else ti.field(kind, shape)
        values = np.dstack([ramp, ramp[::-1], 1 - ramp, ramp])[..., :channels] if channels else ramp
        field.from_numpy((values * (255 if dtype == "u8" else 1)).astype(field.to_numpy().dtype))
        yield f"field of {channels or 1} x {dtype}", lambda gui, field=field: gui.set_image(field)
        if channels != 2:
            array = field.to_numpy()
            yield f"array of {channels or 1} x {dtype}", lambda gui, array=array: gui.set_image(array)


def best_time(gui: Any, draw: Draw, end: str, arguments: argparse.Namespace, file: str) -> float:
    clock, times = time.process_time if arguments.cpu_time else time.perf_counter, []
    while len(times) < 4 or sum(times[1:]) < arguments.seconds:
        start = clock()
        draw(gui)
        if end == "read":
            gui.get_image()
        gui.show(file if end == "saved" else None)
        times.append(clock() - start)
    return min(times[1:])


def measure(arguments: argparse.Namespace) -> dict[str, dict[str, float]]:
    ti = importlib.import_module(arguments.module)
    ti.init(ti.cpu, **{"cpu_max_num_threads": 1} if arguments.cpu_time else {})
    guis = {end: [ti.GUI(end, SIDE, show_gui=end == "window")] for end in arguments.ends}
    if "window" in guis:
        guis["window"].append(ti.GUI("fast", SIDE, fast_gui=True))
    results: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, draw in problems(ti):
            can_be_fast = name.startswith(("field of 3", "field of 4"))
            for end in arguments.ends if arguments.filter in name else ():
                times = []
                for gui in guis[end][: 1 + can_be_fast]:
                    gui.fps_limit = None
                    times.append(best_time(gui, draw, end, arguments, f"{folder}/frame.png"))
                results.setdefault(name, {})[end] = min(times)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="part of the names to run")
    parser.add_argument("--ends", nargs="+", choices=ENDS, default=ENDS if "DISPLAY" in os.environ else ENDS[:-1])
    parser.add_argument("--seconds", type=float, default=0.2, help="for each figure")
    parser.add_argument("--cpu-time", action="store_true", help="the CPU time of one thread, for a busy machine")
    parser.add_argument("--json", type=Path, help="where to write the seconds")
    parser.add_argument("--module", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.module:
        print(json.dumps(measure(arguments)))
        return
    results = {}
    for module in ("pullback.taichi", "taichi"):
        command = [sys.executable, __file__, *sys.argv[1:], "--module", module]
        output = subprocess.check_output(command, env=os.environ | {"TI_SKIP_VERSION_CHECK": "ON"}, text=True)
        results[module] = json.loads(output.splitlines()[-1])
    print(f"Milliseconds for a frame of {SIDE} x {SIDE}: Pullback, Taichi, and Taichi's over Pullback's")
    print(" " * 22 + "".join(f"{end:>24}" for end in arguments.ends))
    for name, ours in results["pullback.taichi"].items():
        pairs = [(1e3 * ours[end], 1e3 * results["taichi"][name][end]) for end in arguments.ends]
        print(f"{name:22}" + "".join(f"{mine:9.2f}{theirs:7.2f}{theirs / mine:7.1f}x" for mine, theirs in pairs))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
