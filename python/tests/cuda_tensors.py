"""Stand-ins for CUDA tensors, which PyTorch cannot make without a GPU.

Their values are in the simulated driver's memory. An operator fetches them on the current stream, runs on the CPU, and
queues the copy of its results, so a kernel that is out of order with that stream sees or leaves wrong numbers.
"""

import types
import weakref

import cuda_memory
import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda:0")
_aten = torch.ops.aten
_UNSET = {_aten.new_empty.default, _aten.empty_like.default, _aten.new_empty_strided.default}
# By the storage of the CPU tensors that mirror them.
_memories = weakref.WeakValueDictionary()


def _on_storage(tensor, action):
    action(tensor.mirror.untyped_storage().data_ptr())


class CudaTensor(torch.Tensor):
    """To PyTorch's C++ it is on the CPU."""

    is_cuda, is_cpu, device = True, False, CUDA
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, mirror, is_set=True):
        self = torch.Tensor._make_wrapper_subclass(
            cls, mirror.shape, strides=mirror.stride(), storage_offset=mirror.storage_offset(), dtype=mirror.dtype
        )
        storage = mirror.untyped_storage()
        self.mirror, self.memory = mirror, _memories.get(storage._cdata)
        if self.memory is None:
            self.memory = _memories[storage._cdata] = cuda_memory.Memory(storage.nbytes())
            self.memory.storage = storage
            if is_set:
                _on_storage(self, self.memory.upload)
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        ours = [each for each in tensors if isinstance(each, cls)]
        if func is not _aten.copy_.default and any(each.ndim and not isinstance(each, cls) for each in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        if func is _aten.copy_.default and len(ours) == 2 and ours[0].mirror.is_set_to(ours[1].mirror):
            return args[0]
        for each in () if func.is_view or func in _UNSET or func is _aten.new_zeros.default else ours:
            _on_storage(each, each.memory.download)
        inner, named = tree_map_only(cls, lambda each: each.mirror, (args, kwargs or {}))
        result = func(*inner, **named)
        if not func._schema.is_mutable:
            return tree_map_only(torch.Tensor, lambda each: cls(each, func not in _UNSET), result)
        if isinstance(args[0], cls):
            _on_storage(args[0], args[0].memory.upload)
        return args[0]

    def __repr__(self):
        return f"CudaTensor({tuple(self.shape)})"

    def untyped_storage(self):
        return types.SimpleNamespace(data_ptr=lambda: self.memory.address)

    def data_ptr(self):
        return self.memory.address + self.storage_offset() * self.element_size()

    def to(self, place, dtype=None):
        if isinstance(place, torch.dtype):
            return super().to(place)
        moved = self if torch.device(place).type == "cuda" else self.cpu()
        return moved.to(dtype or self.dtype)

    def cpu(self):
        return _ToHost.apply(self)

    def tolist(self):
        return self.detach().cpu().tolist()


class _ToHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return put(gradient)


class _ToDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return CudaTensor(tensor.detach().clone())

    @staticmethod
    def backward(ctx, gradient):
        return gradient.cpu()


def put(tensor):
    """As `tensor.cuda()`."""
    return _ToDevice.apply(tensor)


def _to_dlpack(tensor):
    like = np.asarray(tensor.mirror)
    return cuda_memory.capsule(tensor.memory, tensor.data_ptr() - tensor.memory.address, like)


def install(monkeypatch):
    """Answers the few calls of `torch` that the product makes only for a GPU."""
    real_empty = torch.empty

    def empty(*shape, device=None, **options):
        if device is not None and torch.device(device).type == "cuda":
            return CudaTensor(real_empty(*shape, **options), is_set=False)
        return real_empty(*shape, device=device, **options)

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: cuda_memory.current.stream, raising=False)
    monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", _to_dlpack)
