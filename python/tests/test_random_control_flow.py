"""Random nests of static and run-time control flow must take the paths that Python takes.

The front end decides which jumps are certain and drops the code behind them, which no test of the compiler can see.
"""

import random
import textwrap

import numpy as np
import pytest
from support import import_text

import pullback.taichi as ti

INPUTS = 24


class Generator:
    """Writes the body of a function that hashes the path it takes into `h`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names = 0

    def condition(self, indices):
        term = self.random.choice(["n", "h", *indices])
        test = f"({term} + n) % {self.random.randint(2, 4)} == 0"
        return test if self.random.random() < 0.7 else f"{test} {self.random.choice(['and', 'or'])} n > 11"

    def block(self, depth, indices, static_indices):
        count = self.random.randint(1, 3)
        lines = [self.statement(depth, indices, static_indices) for _ in range(count)]
        if depth > 0 and self.random.random() < 0.45:
            lines.append(self.random.choice(["return h", *(["break", "continue"] * 2 if indices else [])]))
        return textwrap.indent("\n".join(lines), "    ")

    def statement(self, depth, indices, static_indices):
        kinds = ["step", "if", "if", "static if", "for", "static for", "static for", "while"]
        kind = self.random.choice(kinds) if depth < 3 else "step"
        if kind == "step":
            return f"h = (h * 31 + {self.random.choice([self.random.randint(1, 99), *indices])}) % 10007"

        def test(static):
            fixed = f"ti.static({self.random.choice([0, 1, *static_indices])} % 2 == 0)"
            return fixed if static else self.condition(indices)

        if kind.endswith("if"):
            heads = [f"if {test(kind != 'if')}:", f"elif {test(self.random.random() < 0.3)}:", "else:"]
            chosen = [heads[0], *(head for head in heads[1:] if self.random.random() < 0.4)]
            return "\n".join(f"{head}\n{self.block(depth + 1, indices, static_indices)}" for head in chosen)
        self.names += 1
        index = f"i{self.names}"
        head = {
            "for": f"for {index} in range(n % 4):",
            "static for": f"for {index} in ti.static(range({self.random.randint(0, 3)})):",
            "while": f"{index} = 0\nwhile True:\n    {index} += 1\n    if {index} > n % 3:\n        break",
        }[kind]
        inner_static = [*static_indices, index] if kind == "static for" else static_indices
        return f"{head}\n{self.block(depth + 1, [*indices, index], inner_static)}"


@pytest.mark.parametrize("seed", range(60))
def test_the_path_is_that_of_python(interpreter, tmp_path, seed):
    text = f"import pullback.taichi as ti\ndef path(n):\n    h = 1\n{Generator(seed).block(0, [], [])}\n    return -h\n"
    path = import_text(tmp_path / "module.py", text).path
    inlined = ti.func(path)

    @ti.kernel
    def run(results: ti.types.ndarray()):
        for n in results:
            results[n] = inlined(n)

    results = np.zeros(INPUTS, int)
    run(results)
    assert results.tolist() == [path(n) for n in range(INPUTS)], text
