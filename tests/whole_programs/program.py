"""A program: Python statements, and the mode in which they run."""

import itertools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

import numpy as np

LIBRARY = Path(__file__).with_name("library.py")
N = 4
SHAPES = {
    **dict.fromkeys("x w y z s front back scratch fixed plain row fixed_row plain_row".split(), (N,)),
    "v": (N, 2),
    "grid": (2, N),
    "loss": (),
}
# The fields whose gradients are checked. The tensor `theta`, the program's argument, is an input too.
INPUT_FIELDS = ("x", "w", "y", "row")
GLOBALS = "global target, rate, memory"

Arrays = dict[str, np.ndarray]

_serial_numbers = itertools.count()


@dataclass(frozen=True)
class Statement:
    text: str
    body: tuple["Statement", ...] = ()

    def lines(self, indent: str) -> Iterator[str]:
        for line in self.text.splitlines():
            yield indent + line
        for statement in self.body:
            yield from statement.lines(indent + "    ")


@dataclass(frozen=True)
class Program:
    seed: int
    mode: str  # "tape", "forward" or "differentiable"
    infer_grad: bool | None
    retain_grad: bool
    memory_limit: int | None
    inputs: tuple[str, ...]
    # The elements of `w` that Python sets before any kernel runs. They are inputs all the same.
    late_inputs: tuple[int, ...]
    helpers: tuple[Statement, ...]
    body: tuple[Statement, ...]
    # The outer and the inner mode, for a second derivative in place of the first.
    nesting: tuple[str, ...] = ()

    def source(self) -> str:
        # Reading the inputs that may be overwritten makes their gradients those by the values on entry.
        late = "".join(f"w[{k}] = 0.25\n" for k in self.late_inputs)
        start = Statement(f"{GLOBALS}\n{late}measure(y, 0.5)\nmeasure_array(row)")
        functions = (*self.helpers, Statement("def program(theta):", (start, *self.body)))
        return "\n\n".join("".join(line + "\n" for line in function.lines("")) for function in functions)

    def __str__(self) -> str:
        options = f", retain_grad={self.retain_grad}, memory_limit={self.memory_limit}" if self.mode == "tape" else ""
        inputs, mode = " ".join(self.inputs), " around ".join(self.nesting) or self.mode
        return f"# seed {self.seed}: {mode} by {inputs}, infer_grad={self.infer_grad}{options}\n{self.source()}"

    def compile(self) -> CodeType:
        """Also leaves the source in `linecache`, where Pullback looks for it."""
        source, name = self.source(), f"program_{next(_serial_numbers)}.py"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        return compile(source, name, "exec")

    def data(self) -> tuple[Arrays, Arrays]:
        """The values on entry, and the direction in which the inputs are varied."""
        random = np.random.default_rng(self.seed)
        values = {name: random.uniform(-1, 1, shape) for name, shape in {**SHAPES, "theta": (N,)}.items()}
        values["loss"] = np.zeros(())
        return values, {name: random.choice([-1, 1], N) * random.uniform(0.5, 1, N) for name in self.inputs}
