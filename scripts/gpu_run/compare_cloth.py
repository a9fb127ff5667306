"""Compares the cloth's loss and gradients on the GPU with the CPU's: in both forms, deterministic and not."""

import argparse
import itertools
import json
import sys
from pathlib import Path

import numpy as np

import pullback.taichi as ti

sys.path.append(str(Path(__file__).resolve().parents[1] / "bench/kernels"))

import cloth

# Only the order of their f32 sums differs.
TOLERANCE = 1e-3
# The later ones replay graphs.
STEPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="for a simulated driver or a sanitizer")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    problem = cloth.PROBLEMS["tiny_cloth" if arguments.small else "cloth"]
    rows = {}
    for form, deterministic in itertools.product(("plain", "tuned"), (False, True)):
        ti.init(arch=ti.cpu)
        expected = cloth.kernel_model(ti, problem, form == "tuned")()
        ti.init(arch=ti.cuda, enable_fallback=False, deterministic=deterministic)
        step = cloth.kernel_model(ti, problem, form == "tuned")
        values = [step() for _ in range(STEPS)]
        error, repeats = float(np.abs(np.divide(values, expected) - 1).max()), len(set(values)) == 1
        name = form + ", deterministic" * deterministic
        passed = error < TOLERANCE and (repeats or not deterministic)
        rows[name] = {"passed": passed, "cpu": expected, "gpu": values, "error": error, "repeats": repeats}
        print(f"{name:22}relative error {error:.1e}, {'the same' if repeats else 'other'} bits on each step")
        if arguments.json:
            arguments.json.write_text(json.dumps({"forms": rows}))
    if wrong := [name for name, row in rows.items() if not row["passed"]]:
        sys.exit(f"wrong on the GPU: {'; '.join(wrong)}")
    print(f"{len(rows)} forms agree with the CPU, to {max(row['error'] for row in rows.values()):.0e}")


if __name__ == "__main__":
    main()
