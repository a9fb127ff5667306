"""What only the simulated driver can show of shared CUDA memory: order, waits, copies, and other libraries' arrays."""

import contextlib
import gc
import re

import cuda_memory
import cuda_tensors
import numpy as np
import pytest
import torch
from cuda_memory import Array, OldArray, on_stream
from cuda_tensors import put
from support import assert_values, field_of, uniform, use_engine

import pullback
import pullback.taichi as ti
from pullback import _core
from pullback.taichi._base import _cuda_arrays, _torch_cuda
from pullback.torch import _nodes, differentiable

pytestmark = pytest.mark.simulated
A, B = uniform(5), uniform(5, seed=1)


@pytest.fixture(autouse=True)
def _gpu(monkeypatch):
    use_engine(monkeypatch, "cuda")
    cuda_tensors.install(monkeypatch)
    ti.init(default_fp=ti.f64)
    with on_stream():
        yield
    ti.reset()


@ti.kernel
def square(x: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in ti.grouped(x):
        y[i] = x[i] ** 2


@contextlib.contextmanager
def no_copy(waits):
    # Freeing an earlier test's runtime would count as a wait, and a kernel keeps that until its next call.
    square(np.ones(1), np.ones(1))
    gc.collect()
    before = cuda_memory.counts()
    yield
    assert cuda_memory.counts() == before | {"waits": before["waits"] + waits}


def test_launches_on_tensors_neither_copy_nor_wait():
    x, y = put(torch.tensor(A)).requires_grad_(), put(torch.tensor(B)).requires_grad_()
    y.grad = put(torch.tensor(B))
    with no_copy(waits=0):
        for _ in range(20):
            square(x, y)
        square.grad(x, y)
    np.testing.assert_allclose(x.grad.tolist(), 2 * A * B)


def test_copies_of_fields_stay_on_the_device():
    first, second, third = ti.Vector.field(2, ti.f32, 5), ti.Vector.field(2, ti.f32, 5), ti.Vector.field(2, ti.i32, 5)
    values = np.arange(10.0).reshape(5, 2)
    with no_copy(waits=0):
        first.from_torch(put(torch.tensor(values)))
        second.copy_from(first)
        third.copy_from(second)
        result = third.to_torch("cuda")
    assert result.tolist() == values.tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_training_step_neither_copies_nor_waits(dtype):
    state = ti.field(ti.f32, 3)

    @differentiable
    def layer(x):
        square(x, y := torch.empty_like(x))
        state.from_torch(y)
        return state.to_torch()

    x = put(torch.tensor([1, 2, 3], dtype=dtype)).requires_grad_()
    with no_copy(waits=0):
        for _ in range(3):
            layer(x).sum().backward()
    assert x.grad.tolist() == [6, 12, 18]


def test_the_tests_can_see_a_kernel_that_follows_the_wrong_stream(monkeypatch):
    monkeypatch.setattr(_torch_cuda, "current_stream", lambda: 0)
    x, y = put(torch.tensor(A)), put(torch.tensor(B))
    square(x, y)
    ti.sync()
    assert not np.allclose(y.tolist(), A**2)

    x, y = put(torch.tensor(A)), put(torch.tensor(B))
    assert (x.tolist(), y.tolist()) == (A.tolist(), B.tolist())
    square(x, y)
    assert y.tolist() == B.tolist()


def test_a_launch_that_runs_no_python_still_asks_for_the_stream(monkeypatch):
    streams, calls = [], []
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda _: streams.append(s := cuda_memory.current.stream) or s
    )

    @differentiable
    def layer(x):
        square(x, y := torch.empty_like(x))
        monkeypatch.setattr(type(square), "_call", lambda *arguments: calls.append(arguments))
        with on_stream() as side:
            square(x, y)
        assert (calls, streams[-1]) == ([], side)
        return y

    np.testing.assert_allclose(layer(put(torch.tensor(A))).tolist(), A**2)


def test_a_node_that_only_reads_tensors_has_an_output_on_the_gpu(monkeypatch):
    """Without one PyTorch would not give its backward pass the forward's stream."""
    outputs, apply = [], _nodes.Node.apply
    monkeypatch.setattr(_nodes.Node, "apply", lambda *inputs: outputs.append(apply(*inputs)) or outputs[-1])
    differentiable(ti.field(ti.f64, 5).from_torch)(put(torch.tensor(A)).requires_grad_())
    assert [[each.is_cuda for each in node] for node in outputs] == [[True]]


@pytest.mark.parametrize("key", [np.s_[1:, 2:5], np.s_[1:2, 2:5], np.s_[2, 3], np.s_[1:]])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.int64, torch.float32])
def test_pytorchs_own_capsules_are_read_rightly(key, dtype):
    tensor = torch.zeros(4, 6, dtype=dtype)[key]
    array = _cuda_arrays.CudaArray("x", _core.Exported(torch._C._to_dlpack(tensor)), writable=True)
    assert (array.address, array.shape, array.dtype) == (tensor.data_ptr(), tensor.shape, tensor.numpy().dtype)
    assert array.flags.c_contiguous == tensor.is_contiguous()


@pytest.mark.parametrize("kind", [Array, OldArray])
def test_another_librarys_array_is_used_in_place_and_waited_for(kind):
    x, y = kind(A, read_only=True), kind(B)
    with no_copy(waits=1):
        square(x, y)
    np.testing.assert_allclose(y.get(), A**2)
    with pytest.raises(ti.TaichiCompilationError, match="y is a read-only CUDA array"):
        square(y, x)


def test_an_array_that_cannot_say_whether_it_is_writable_is_not(monkeypatch):
    monkeypatch.delattr(OldArray, "__cuda_array_interface__")
    with pytest.raises(ti.TaichiCompilationError, match="y is a read-only CUDA array"):
        square(Array(A), OldArray(B))


def test_an_array_in_fortrans_order():
    values = np.asfortranarray(uniform((3, 4)))
    square(Array(values), y := Array(np.zeros((3, 4))))
    np.testing.assert_allclose(y.get(), values**2)


def test_an_array_and_a_tensor_on_different_streams():
    with on_stream() as other:
        y = Array(B)
        assert y.get().tolist() == B.tolist()
    square(put(torch.tensor(A)), y)
    with on_stream(other):
        np.testing.assert_allclose(y.get(), A**2)


def test_an_array_is_a_constant_to_a_tape_and_to_a_function():
    x, loss, weights = field_of(A), field_of(0.0), Array(B)

    @ti.kernel
    def weigh(weights: ti.types.ndarray()):
        for i in x:
            loss[None] += x[i] * weights[i]

    def twice():
        weights.set(B)
        weigh(weights)
        weights.set(2 * B)
        weigh(weights)
        weights.set(A)

    with ti.ad.Tape(loss):
        twice()
    assert_values(x.grad, 3 * B)
    assert weights.get().tolist() == A.tolist()

    @differentiable
    def layer(start):
        x.from_torch(start)
        twice()
        return loss.to_torch()

    start = torch.tensor(A, requires_grad=True)
    layer(start).backward()
    np.testing.assert_allclose(start.grad, 3 * B)


def test_a_launch_gives_its_arrays_back():
    gc.collect()
    before = set(cuda_memory.exports)
    square(Array(A), put(torch.tensor(B)))
    assert set(cuda_memory.exports) <= before


def on_second_gpu():
    tensor = put(torch.tensor(A))
    tensor.device = torch.device("cuda:1")
    return tensor


class Refusing(Array):
    def __dlpack__(self, **options):
        raise BufferError("it is sharded")


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Array(A, device=1), "is on cuda:1 but kernels run on cuda:0"),
        (on_second_gpu, "is on cuda:1 but kernels run on cuda:0"),
        (lambda: torch.zeros(5, device="meta"), "is on meta but kernels run on cuda:0"),
        (lambda: Array(A, misalignment=4)[:4], "is not aligned to its elements of 8 bytes"),
        (lambda: Array(A)[::2], "has shape (3,) and strides (16,) but must be contiguous"),
        (lambda: Array(A.astype(np.complex64)), "holds DLPack's type 5 with 64 bits but must hold"),
        (lambda: Refusing(A), "cannot be shared through DLPack: it is sharded"),
    ],
)
def test_a_refusal_names_the_argument(make, text):
    with pytest.raises((pullback.InvalidArgument, TypeError), match=re.escape(f"argument x of kernel square {text}")):
        square(make(), Array(B))


def test_overlapping_arrays_are_refused():
    x = Array(A)
    with pytest.raises(pullback.InvalidArgument, match="overlap in memory"):
        square(x[:3], x[2:])


def test_the_cpu_refuses_an_array(monkeypatch):
    monkeypatch.delenv("TI_ARCH")
    ti.init(arch=ti.cpu)
    with pytest.raises(
        pullback.InvalidArgument, match=re.escape("is on cuda:0 but kernels run on the CPU; use ti.init")
    ):
        square(Array(A), np.zeros(5))
