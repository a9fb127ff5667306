"""Derivatives of random funcs, against the same code in Python with complex steps."""

import random

import numpy as np
import pytest
from support import central_differences, complex_step, import_text, uniform

import pullback.taichi as ti

LOCALS = ("a", "b", "c")
TEMPLATE = """
import numpy as np
import pullback.taichi as ti
@ti.func
def in_kernel(p):
{0}
def in_python(p):
{1}
@ti.kernel
def evaluate(p: ti.types.vector(3, float)) -> tuple[ti.types.vector(3, float), ti.types.matrix(3, 3, float)]:
    return ti.ad.grad(in_kernel)(p), ti.ad.hessian(in_kernel)(p)
"""


class Writer:
    """With `only_sums`, loops add to `total` and assign nothing else that lasts, so that they can be reversed."""

    def __init__(self, seed):
        self.random, self.names = random.Random(seed), 0
        self.only_sums = seed % 2 == 0

    def expression(self, values, depth=2):
        if depth == 0:
            return self.random.choice(values)
        form = self.random.choice(["({} * {})", "ti.sin({} + {})", "({} - 0.3 * {})", "({} / (2 + ti.sin({})))"])
        return form.format(*(self.expression(values, self.random.randrange(depth)) for _ in range(2)))

    def statement(self, values, depth, in_loop):
        value, name = self.expression(values), f"n{self.names}"
        self.names += 1
        test = f"if ti.sin(7 * {self.expression([*values, 'total'])}) > 0.1:"
        kind = self.random.choice(["add", "add", "assign", "jump", "if", "for", "while"][: 7 if depth else 4])
        if kind == "add":
            return [f"total {self.random.choice('+-')}= {value}"]
        if kind == "assign" and in_loop and self.only_sums:
            values.append(name)
            return [f"{name} = {value}"]
        if kind == "assign":
            return [f"{self.random.choice(LOCALS)} = ti.sin({value} + total)"]
        if kind == "jump":
            jumps = ["break", "continue"] if in_loop else []
            return [
                test,
                "    " + self.random.choice(jumps if jumps and self.only_sums else [*jumps, f"return {value}"]),
            ]
        body = self.block(values, depth - 1, in_loop or kind != "if")
        if kind == "if":
            return [test, *body, "else:", *self.block(values, depth - 1, in_loop)]
        if kind == "for":
            return [f"for {name} in range({self.random.randrange(4)}):", *body]
        return [f"{name} = 0", f"while {name} < 3:", f"    {name} += 1", *body]

    def block(self, values, depth, in_loop):
        visible = list(values)
        count = self.random.randint(2, 3)
        return ["    " + line for _ in range(count) for line in self.statement(visible, depth, in_loop)]

    def body(self):
        start = "    a, b, c, total = p[0], p[1], p[2], p[0] * p[1]"
        return "\n".join([start, *self.block(LOCALS, 3, in_loop=False), "    return total * ti.sin(total + a * b * c)"])


@pytest.mark.parametrize("seed", range(24))
def test_a_random_func(interpreter, tmp_path, seed):
    ti.init(default_fp=ti.f64)
    body = Writer(seed).body()
    module = import_text(tmp_path / "random_func.py", TEMPLATE.format(body, body.replace("ti.", "np.")))
    point = uniform(3, seed)
    slope, curvature = module.evaluate(point)
    np.testing.assert_allclose(slope.to_numpy(), complex_step(module.in_python, point), rtol=1e-9, atol=1e-11)
    rows = [central_differences(lambda p, k=k: complex_step(module.in_python, p)[k], point, 1e-8) for k in range(3)]
    np.testing.assert_allclose(curvature.to_numpy(), rows, rtol=0, atol=1e-5 * (1 + np.abs(rows).max()))
