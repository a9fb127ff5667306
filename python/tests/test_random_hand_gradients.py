"""Random kernels that overwrite what they read. `kernel.grad()` must agree with a tape, or else refuse cleanly."""

import os
import random

import numpy as np
import pytest
from support import field_of, import_text, integers_of

import pullback
import pullback.taichi as ti

N = 5
FIELDS = "abcd"
COUNT = int(os.environ.get("PULLBACK_RANDOM_KERNELS", "150"))


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = []

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def element(self, index):
        where = self.pick(index, index, index, index, f"order[{index}]", f"({index} + 1) % {N}", f"k[{index}] % {N}")
        return f"{self.random.choice(FIELDS)}[{where}]"

    def value(self, index, depth=2):
        if depth == 0:
            return self.pick(lambda: self.element(index), lambda: self.element(index), "v", "total", "0.7")
        form = self.pick("{} * {}", "{} + {}", "({} - 0.3 * {})", "ti.sin({})", "ti.max({}, 1.1 * {})", "{}", "{}")
        return form.format(*(self.value(index, depth - 1) for _ in range(2)))

    def block(self, indent, index, depth):
        for _ in range(self.random.randint(1, 3)):
            self.statement(indent, index, depth)

    def statement(self, indent, index, depth):
        def add(*lines):
            self.lines += ["    " * indent + line for line in lines]

        kind = self.random.randrange(14 if depth else 10)
        target, value = self.element(index), self.value(index)
        if kind < 10:
            extreme = f"ti.atomic_{self.pick('min', 'max')}({target}, {self.random.uniform(0.9, 1.1)} * ({value}))"
            counter = self.pick(f"k[{index}] += 1", f"k[{index}] = 2", f"v += ti.atomic_add(k[{index}], 2)")
            stores = [f"{target} = {value}"] * 3 + [f"{target} += {value}"] * 2
            add([*stores, f"v = {value}", f"v += {value}", f"{target} *= ti.cos({value})", extreme, counter][kind])
        elif kind < 12:
            add(f"if {value} > 0.8 {self.pick('', f'and {target} < 1.2', f'or k[{index}] == 1')}:")
            self.block(indent + 1, index, depth - 1)
        elif kind == 12:
            add(f"for j{depth} in range({self.pick('2', f'k[{index}] % 3')}):")
            self.block(indent + 1, self.pick(index, f"j{depth}"), depth - 1)
            add(f"    if {self.value(index, 1)} > 1.1: break")
        else:
            add(f"n{depth} = 0", f"while n{depth} < 3 and {value} < 1:", f"    n{depth} += 1")
            self.block(indent + 1, index, depth - 1)

    def kernel(self):
        self.lines = ["    total = 0.5"]
        for name in self.random.sample(FIELDS, self.random.randrange(4)):
            self.lines += [f"    for i in {name}:", f"        {name}[i] = ti.cos(e[i] * {self.random.random()})"]
        for _ in range(self.random.randint(1, 3)):
            self.lines += self.pick([], [], [f"    total += {self.element('1')}"])
            self.lines += [f"    for i in range({self.pick(N, N, N, f'k[0] % {N}')}):", "        v = 0.9"]
            self.block(2, "i", 2)
        parameters = ", ".join(f"{name}: ti.template()" for name in (*FIELDS, "e", "order", "k"))
        return "\n".join(["import pullback.taichi as ti", "@ti.kernel", f"def run({parameters}):", *self.lines, ""])


@ti.kernel
def weigh(field: ti.template(), weights: ti.types.ndarray(), loss: ti.template()):
    for i in field:
        loss[None] += weights[i] * field[i]


def count_answers(seed, folder):
    text = Writer(seed).kernel()
    run = import_text(folder / f"kernel_{seed}.py", text).run
    numbers = np.random.default_rng(seed)
    floats = [field_of(numbers.uniform(0.5, 1.5, N)) for _ in (*FIELDS, "e")]
    fields = *floats, integers_of(numbers.permutation(N)), integers_of(numbers.integers(0, 5, N))
    first, loss, answers = [field.to_numpy() for field in fields], field_of(0.0), 0
    for density in (1, 0.3, 0.1):
        seeds = numbers.uniform(1, 2, (len(floats), N)) * (numbers.random((len(floats), N)) < density)
        for field, values in zip(fields, first, strict=True):
            field.from_numpy(values)
        with ti.ad.Tape(loss, retain_grad=False):
            run(*fields)
            for field, weights in zip(floats, seeds, strict=True):
                weigh(field, weights, loss)
        expected = [field.grad.to_numpy() for field in floats]
        for field, weights in zip(floats, seeds, strict=True):
            field.grad.from_numpy(weights)
        last = [field.to_numpy() for field in fields]
        try:
            run.grad(*fields)
            answers += 1
        except pullback.GradientError:
            expected = seeds
        np.testing.assert_allclose([field.grad.to_numpy() for field in floats], expected, 1e-9, 1e-9, err_msg=text)
        np.testing.assert_array_equal([field.to_numpy() for field in fields], last)
        ti.ad.clear_all_gradients()
    return answers


@pytest.mark.parametrize(
    ("engine", "share"), [("interpreter", 1), ("4_lanes", 0.03), ("cuda", 0.02)], indirect=["engine"]
)
def test_a_gradient_by_hand_is_right_or_refused(engine, share, tmp_path):
    count = round(COUNT * share)
    answers = sum(count_answers(seed, tmp_path) for seed in range(count))
    assert answers > count / 2
