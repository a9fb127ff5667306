"""PyTorch's side of the GPU: its stream, and its tensors' memory. Nothing here imports it or starts CUDA for it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from pullback import _core
from pullback.taichi._base._cuda_arrays import CudaArray


def current_stream() -> int | None:
    """This thread's, on our GPU. None if PyTorch has nothing there."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    # `torch.cuda.current_stream(0).cuda_stream`, without building an object at each launch.
    stream: int = torch._C._cuda_getCurrentRawStream(0)
    return stream


def in_stream_order(runtime: _core.Runtime) -> contextlib.AbstractContextManager[None]:
    """For what touches tensors and is not a launch. The caller has the runtime's turn."""
    return _following_stream(runtime) if runtime.uses_cuda else contextlib.nullcontext()


@contextlib.contextmanager
def _following_stream(runtime: _core.Runtime) -> Iterator[None]:
    outer = runtime.follow_stream(current_stream())
    try:
        yield
    finally:
        runtime.follow_stream(outer)


def is_with_kernels(tensor: Any, runtime: _core.Runtime) -> bool:
    """Whether it is on a GPU that kernels run on."""
    return runtime.uses_cuda and tensor.is_cuda and tensor.device.index == 0


def names_our_gpu(device: Any, runtime: _core.Runtime) -> bool:
    if device is None or not runtime.uses_cuda:
        return False
    torch = sys.modules["torch"]
    device = torch.device(device)
    return bool(device.type == "cuda" and (torch.cuda.current_device() if device.index is None else device.index) == 0)


def view(label: str, tensor: Any) -> CudaArray:
    # Unlike `__dlpack__`, this works whichever GPU is PyTorch's current one.
    capsule = sys.modules["torch"].utils.dlpack.to_dlpack(tensor.detach())
    return CudaArray(label, _core.Exported(capsule), writable=True)
