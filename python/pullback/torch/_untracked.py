"""A launch inside a differentiable function that is no part of its graph, such as one under `torch.no_grad()`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback import _core
from pullback.taichi._base._external_arrays import Lender, Loan
from pullback.taichi._base._torch_autograd import memory_of, refuse_transformed, values_of
from pullback.torch._segments import densify


class Untracked(Lender):
    """Lends tensors as they are lent outside the function, and copies those that kernels cannot use in place."""

    def __init__(self, runtime: _core.Runtime) -> None:
        super().__init__(runtime)
        self._loans: dict[int, Loan] = {}
        self._originals: dict[Loan, Tensor] = {}
        self._written: list[Loan] = []

    def _admit_tensor(self, label: str, tensor: Tensor) -> Loan:
        if id(tensor) not in self._loans:
            refuse_transformed(label, tensor)
            dense = densify(label, tensor, self._runtime)
            is_copy = memory_of(dense) != memory_of(tensor)
            loan = self._loans[id(tensor)] = super()._admit_tensor(label, dense if is_copy else tensor)
            if is_copy:
                loan.is_widened = tensor.dtype is torch.float16
                self._originals[loan] = values_of(label, tensor)
        return self._loans[id(tensor)]

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        if written and loan in self._originals and not self._reverse:
            self._written.append(loan)
        return super().lend(name, scalar_type, loan, written)

    @contextlib.contextmanager
    def launching(self, arguments: Sequence[Any], reverse: bool) -> Iterator[None]:
        self._reverse = reverse
        self._runtime.begin_custom_call("torch.no_grad()", "", 0, None)
        try:
            yield
        finally:
            self._runtime.end_custom_call(True)
            # The function's backward pass must not reach a `.grad`.
            for loan in self._loans.values():
                if loan.has_gradient and loan.core is not None:
                    loan.lend_zero_gradient()
        with torch.no_grad():
            for loan in self._written:
                self._originals[loan].copy_(loan.tensor)
