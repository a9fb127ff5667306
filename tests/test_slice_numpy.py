"""Strided slices, with all five masks, against NumPy's own indexing."""

import json
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent
PROBE = ROOT / os.environ.get("PULLBACK_BUILD_DIR", "build") / "src" / "ops" / "slice" / "pullback_slice_probe"
BEGIN, END, ELLIPSIS, NEW_AXIS, SHRINK = range(5)


def random_item(rng):
    def bound():
        return rng.choice([None, rng.randint(-7, 7), rng.randint(-3, 3), rng.choice([-(2**63), 2**63 - 1])])

    step = rng.choice([1, 1, 1, -1, -1, 2, -2, 3, -3, 2**63 - 1, -(2**63)])
    return rng.choices([slice(bound(), bound(), step), rng.randint(-3, 3), None, ...], weights=[6, 2, 2, 1])[0]


def encode(rng, shape, subscript):
    """One line for the probe. Whatever an item does not use is filled with noise, which must be ignored."""
    begin, end, strides, masks = [], [], [], [0] * 5
    for entry, item in enumerate(subscript):
        first, last, step = rng.randint(-9, 9), rng.randint(-9, 9), rng.choice([-2, 1, 3])
        bits = [rng.random() < 0.5 for _ in masks]
        if item is ...:
            bits[ELLIPSIS] = True
        elif item is None:
            bits[ELLIPSIS], bits[NEW_AXIS] = False, True
        elif isinstance(item, int):
            bits[ELLIPSIS:] = False, False, True
            first, step = item, abs(step)
        else:
            bits = [item.start is None, item.stop is None, False, False, False]
            first, last, step = first if bits[BEGIN] else item.start, last if bits[END] else item.stop, item.step
        begin.append(first)
        end.append(last)
        strides.append(step)
        masks = [mask | bit << entry for mask, bit in zip(masks, bits, strict=True)]
    numbers = [number for numbers in (shape, begin, end, strides) for number in (len(numbers), *numbers)]
    return " ".join(map(str, numbers + masks))


def numpy_answer(shape, subscript):
    x = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
    try:
        y = np.asarray(x[subscript])
    except IndexError:
        return None
    grad_x = np.zeros_like(x)
    grad_x[subscript] = y
    return {"shape": list(y.shape), "y": y.ravel().tolist(), "grad_x": grad_x.ravel().tolist()}


@pytest.mark.parametrize("rank", range(9))
def test_slices_and_their_gradients_agree_with_numpy(rank):
    assert PROBE.exists(), f"{PROBE} is missing: build with -DPULLBACK_BUILD_TESTS=ON, or set PULLBACK_BUILD_DIR"
    rng = random.Random(rank)
    lengths = [0, *[1, 2, 3, 4, 6] * 4] if rank < 5 else [1, 2, 3]
    cases = [
        (rng.choices(lengths, k=rank), tuple(random_item(rng) for _ in range(rng.randint(0, rank + 2))))
        for _ in range(600)
    ]
    lines = "\n".join(encode(rng, *case) for case in cases)
    output = subprocess.run([PROBE], input=lines, capture_output=True, text=True, check=True).stdout

    refused = 0
    for case, answer in zip(cases, map(json.loads, output.splitlines()), strict=True):
        expected = numpy_answer(*case)
        if expected is None:
            assert "error" in answer, case
            refused += 1
        else:
            assert answer == expected, case
    assert 0 < refused < 0.7 * len(cases)
