"""The runtime's replayer, on tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pullback import _core
from pullback.taichi._base import _state, _torch_cuda
from pullback.taichi._values import _dtypes
from pullback.torch._replay._patchwork import Box, shape_of
from pullback.torch._replay._routines import Form
from pullback.torch._segments import densify, loan_of

CPU = torch.device("cpu")


@functools.cache
def _torch_dtype(scalar_type: _core.Type) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, np.dtype(_dtypes.of(scalar_type)._numpy).name)
    return dtype


def form_in(port: _core.Port, box: Box, device: torch.device) -> Form:
    return Form(shape_of(box), _torch_dtype(port.type), device, not port.carries)


@dataclasses.dataclass
class Engine:
    """What the replays of one call share."""

    replayer: _core.Replayer
    context: _state.Context
    # Where the contents of fields go as tensors.
    device: torch.device = CPU

    @contextlib.contextmanager
    def turn(self) -> Iterator[_core.Replayer]:
        with self.context.runtime as runtime, _torch_cuda.in_stream_order(runtime), torch._C.DisableTorchFunction():
            yield self.replayer

    def lend(self, tensor: Tensor) -> _core.Field:
        """An output must be a new tensor, since one that kernels cannot use in place is copied."""
        name, runtime = "a tensor", self.context.runtime
        loan = loan_of(name, densify(name, tensor, runtime))
        return loan.borrow(name, _dtypes.BY_NUMPY[loan.values.dtype]._core, runtime)

    def place_for(self, form: Form) -> Tensor:
        """Where kernels can write what is to have this form."""
        is_narrow = form.dtype.is_floating_point and form.dtype is not torch.float64
        device = form.device if _torch_cuda.names_our_gpu(form.device, self.context.runtime) else CPU
        return Form(form.shape, torch.float32 if is_narrow else form.dtype, device).empty()
