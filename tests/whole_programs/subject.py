"""Runs programs on Pullback."""

import contextlib
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import numpy as np
import torch

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

from .program import INPUT_FIELDS, LIBRARY, SHAPES, Arrays, N, Program


@dataclass
class Found:
    values: Arrays = field(default_factory=dict)
    slope: float = 0.0
    error: Exception | None = None
    warnings: list[str] = field(default_factory=list)


class Subject:
    """A session with the library's fields, in which each kernel is compiled once for all programs."""

    def __init__(self, device: str, infer_grad: bool | None) -> None:
        ti.init(arch=getattr(ti, device), default_fp=ti.f64, infer_grad=infer_grad, enable_fallback=False)
        self.names: dict[str, Any] = {"__name__": "library"}
        exec(compile(LIBRARY.read_text(), LIBRARY, "exec"), self.names)
        self._slope = ti.field(float, (), needs_grad=True)

    def run(self, program: Program, code: CodeType) -> Found:
        self.names.pop("helper", None)
        exec(code, self.names)
        values, direction = program.data()
        theta = torch.tensor(values.pop("theta"), requires_grad=True)
        self.names["reset"](values)
        differentiate = {"tape": self._on_tape, "forward": self._forward, "differentiable": self._in_torch}
        found = Found()
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("always")
            try:
                found.slope = (self._nested if program.nesting else differentiate[program.mode])(
                    program, theta, direction
                )
                found.values = {name: self.names[name].to_numpy() for name in SHAPES}
            except Exception as error:
                found.error = error
                # A GPU may have a further fault to report.
                with contextlib.suppress(pullback.Error):
                    ti.sync()
        found.warnings = [str(warning.message) for warning in caught]
        return found

    def _on_tape(self, program: Program, theta: torch.Tensor, direction: Arrays) -> float:
        with ti.ad.Tape(self.names["loss"], retain_grad=program.retain_grad, memory_limit=program.memory_limit):
            self.names["program"](theta)
        slope = sum(self.names[name].grad.to_numpy() @ direction[name] for name in INPUT_FIELDS)
        return slope + _slope(theta, direction["theta"])

    def _forward(self, program: Program, theta: torch.Tensor, direction: Arrays) -> float:
        ((name, seed),) = direction.items()
        with ti.ad.FwdMode(self.names["loss"], self.names[name], seed):
            self.names["program"](theta)
        return self.names["loss"].dual[None]

    def _nested(self, program: Program, theta: torch.Tensor, direction: Arrays) -> float:
        """The second derivative along the direction."""
        inputs = [(self.names[name], along) for name, along in direction.items()]

        def differentiate(mode: str, result: Any, compute: Callable[[], object]) -> Any:
            if mode == "tape":
                with ti.ad.Tape(result, retain_grad=program.retain_grad, memory_limit=program.memory_limit):
                    compute()
                return sum(ti.ad.constant(along[k]) * each.grad[k] for each, along in inputs for k in range(N))
            with ti.ad.FwdMode(result, *inputs[0]):
                for each, along in inputs[1:]:
                    each.dual.from_numpy(along)
                compute()
            return result.dual[None]

        def find_slope() -> None:
            self._slope[None] = differentiate(inner, self.names["loss"], lambda: self.names["program"](theta.detach()))

        outer, inner = program.nesting
        return differentiate(outer, self._slope, find_slope)

    def _in_torch(self, program: Program, theta: torch.Tensor, direction: Arrays) -> float:
        starts = {name: torch.tensor(self.names[name].to_numpy(), requires_grad=True) for name in INPUT_FIELDS}

        @differentiable
        def function(starts: dict[str, torch.Tensor], theta: torch.Tensor) -> torch.Tensor:
            for name, start in starts.items():
                self.names[name].from_torch(start)
            self.names["program"](theta)
            return self.names["loss"].to_torch(device="cpu")

        function(starts, theta).backward()
        return sum(_slope(tensor, direction[name]) for name, tensor in {**starts, "theta": theta}.items())


def _slope(tensor: torch.Tensor, direction: np.ndarray) -> float:
    return 0.0 if tensor.grad is None else float(tensor.grad.numpy() @ direction)
