"""The functions of `pullback.torch`, in each setting that PyTorch offers."""

import itertools
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_cases import CASES, QUIET, Model, each_case, model_inputs, results_and_gradients

import pullback
import pullback.torch as pt
from pullback.torch import _functions, _registration

pytestmark = QUIET


@pytest.fixture
def composite(monkeypatch):
    """Wraps a function so that it takes the way of other devices."""

    def wrap(function):
        def call(*arguments):
            with monkeypatch.context() as patch:
                patch.setattr(_functions, "is_transformed", lambda: True)
                return function(*arguments)

        return call

    return wrap


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "pullback":
            self.calls.setdefault(operator, args)
        return operator(*args, **kwargs or {})


def check_operators(function, inputs):
    with Recorder() as recorder:
        results_and_gradients(function, inputs)
    assert len(recorder.calls) >= 2
    for operator, arguments in recorder.calls.items():
        is_forward = "backward" not in operator.name()
        arguments = [it.detach().requires_grad_(is_forward) if isinstance(it, torch.Tensor) else it for it in arguments]
        torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("case", {it.name: it for it in reversed(CASES)}.values(), ids=lambda case: case.name)
def test_opcheck_passes_on_the_operators_that_a_function_calls(case):
    check_operators(case, case.inputs(torch.float32))


def test_opcheck_passes_on_the_operators_that_the_modules_call():
    check_operators(Model(), model_inputs())


@each_case
def test_first_and_second_derivatives_and_forward_mode_follow_finite_differences(case):
    assert torch.autograd.gradcheck(case, case.inputs(), check_batched_grad=True)
    assert torch.autograd.gradcheck(case, case.inputs(), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(case, case.inputs(), fast_mode=True)


@each_case
def test_any_inputs_may_go_without_a_gradient(case):
    count = len(case.shapes)
    everything = results_and_gradients(case, case.inputs())[-count:]
    for wanted, create_graph in itertools.product(itertools.product([False, True], repeat=count), [False, True]):
        if any(wanted):
            inputs = [it.requires_grad_(flag) for it, flag in zip(case.inputs(), wanted, strict=True)]
            gradients = results_and_gradients(case, inputs, create_graph=create_graph)[-sum(wanted) :]
            assert_close(gradients, tuple(itertools.compress(everything, wanted)))


def test_a_second_derivative_counts_each_use_of_a_tensor_once():
    def function(x):
        return pt.modulate(x, x.sum(0), x.sum(0))

    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert_close(results_and_gradients(function, [x], create_graph=True), results_and_gradients(function, [x]))
    assert torch.autograd.gradgradcheck(function, [x])


def test_a_backward_operator_refuses_to_be_differentiated():
    gradient = torch.ops.pullback.mhc_expand_backward(torch.ones(2, 3, requires_grad=True))
    with pytest.raises(pullback.GradientError, match="mhc_expand_backward cannot be differentiated"):
        gradient.sum().backward()


@each_case
def test_torch_func_gives_the_same_gradients_for_a_batch(case):
    def loss(*inputs):
        return case(*inputs)[0].sin().sum()

    inputs = case.inputs()
    batch = torch.stack([inputs[0], -inputs[0]])
    expected = torch.stack([torch.autograd.grad(loss(x, *inputs[1:]), x)[0] for x in batch])
    assert_close(torch.vmap(lambda x: torch.func.grad(loss)(x, *inputs[1:]))(batch), expected)


@each_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_composite_agrees_with_the_operator(case, dtype, composite):
    fused = results_and_gradients(case, case.inputs(dtype))
    assert_close(results_and_gradients(composite(case), case.inputs(dtype)), fused)
    with torch.autocast("cpu"):
        assert_close(composite(case)(*case.inputs(dtype)), case(*case.inputs(dtype)))

    elsewhere = results_and_gradients(case, case.inputs(dtype, "meta"))
    assert [(it.shape, it.dtype) for it in elsewhere] == [(it.shape, it.dtype) for it in fused]
    assert all(it.is_meta for it in elsewhere)


@each_case
def test_transposed_and_expanded_tensors_give_the_same_results(case):
    def reversed_axes(x):
        order = list(range(x.dim()))[::-1]
        return x.permute(order).contiguous().permute(order)

    for layout in (reversed_axes, lambda x: x[..., :1].expand(x.shape)):
        inputs = [layout(it.detach()).requires_grad_() for it in case.inputs()]
        dense = [it.detach().contiguous().requires_grad_() for it in inputs]
        assert_close(results_and_gradients(case, inputs), results_and_gradients(case, dense))

    inputs = case.inputs()
    y = case(*inputs)[0]
    expanded = torch.autograd.grad(y.sum(), inputs, retain_graph=True)
    assert_close(expanded, torch.autograd.grad(y, inputs, torch.ones_like(y)))


def test_lazily_negated_and_conjugated_tensors_are_read_by_value():
    z = torch.randn(3, 4, dtype=torch.complex64)
    assert_close(pt.pad(z.conj(), (1, 0)), F.pad(z.conj(), (1, 0)))
    assert_close(pt.modulate(z.conj().imag), -z.imag)


@each_case
def test_checkpointing_and_inference_mode_change_nothing(case):
    expected = results_and_gradients(case, case.inputs())
    again = results_and_gradients(lambda *inputs: checkpoint(case, *inputs, use_reentrant=False), case.inputs())
    assert_close(again, expected, rtol=0, atol=0)
    with torch.inference_mode():
        results = case(*case.inputs())
    assert_close(results, expected[: len(results)], rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_every_function_compiles_into_one_graph_with_dynamic_shapes(device):
    def everything(*inputs):
        remaining = list(inputs)
        return tuple([y for case in CASES for y in case(*[remaining.pop(0) for _ in case.shapes])])

    inputs = [it for case in CASES for it in case.inputs(device=device)]
    is_cpu = device == "cpu"
    compiled = torch.compile(everything, fullgraph=True, dynamic=is_cpu, backend="aot_eager" if is_cpu else "eager")
    assert_close(results_and_gradients(compiled, inputs), results_and_gradients(everything, inputs))


def test_channels_last_has_the_same_strides_eagerly_and_under_inductor():
    def function(x):
        return pt.pad(x, (1, 0, 0, 0), "replicate")

    x = torch.randn(1, 2, 2, 2).contiguous(memory_format=torch.channels_last).requires_grad_()
    eager, compiled = (results_and_gradients(it, [x]) for it in (function, torch.compile(function, fullgraph=True)))
    assert_close(compiled, eager)
    assert compiled[0].stride() == eager[0].stride() == F.pad(x, (1, 0, 0, 0), "replicate").stride()


@pytest.mark.parametrize("mode", ["constant", "replicate", "reflect", "circular"])
def test_pad_is_a_drop_in_for_that_of_pytorch(mode, composite):
    rng = random.Random(0)
    compared = 0
    for _ in range(150):
        axes = rng.randint(1, 3)
        x = torch.randn([rng.randint(1, 4) for _ in range(axes + 2)], dtype=torch.float64, requires_grad=True)
        pads = [rng.randint(-2, 3) for _ in range(2 * axes)]

        def ours(x, pads=pads):
            return pt.pad(input=x, pad=pads, mode=mode, value=0)

        try:
            results = results_and_gradients(ours, [x])
        except pullback.InvalidArgument:
            with pytest.raises(pullback.InvalidArgument):
                composite(ours)(x)
            continue
        assert_close(results_and_gradients(composite(ours), [x]), results)
        if results[0].numel() > 0:  # PyTorch refuses some empty results, and leaves others' gradients unwritten.
            assert_close(results, results_and_gradients(lambda x, pads=pads: F.pad(x, pads, mode), [x]))
            compared += 1
    assert compared > 20


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.complex64], ids=str)
def test_pad_takes_any_dtype(dtype):
    x = torch.arange(6).view(2, 3).to(dtype)
    assert_close(pt.pad(x, (1, -1, 0, 2), value=1), F.pad(x, (1, -1, 0, 2), value=1))
    assert_close(pt.pad(x, (1, 0), value=torch.tensor(1)), F.pad(x, (1, 0), value=1))


def test_a_sum_in_bfloat16_is_rounded_once(composite):
    for function in (pt.pad, composite(pt.pad)):
        x = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
        function(x, (0, 999), "replicate").sum().backward()
        assert x.grad.item() == 1000


def test_slices_agree_with_numpy(composite):
    x = torch.arange(20.0).view(4, 5)
    bounds = [None, -6, -5, -1, 0, 2, 5]
    subscripts = [np.s_[None, ..., a:b:step] for a, b, step in itertools.product(bounds, bounds, [-2, -1, 3])]
    for subscript in [
        *subscripts,
        (),
        np.int64(2),
        np.s_[-(2**70) : 2**70],
        np.s_[1, -1],
        np.s_[::-1, None, np.int32(1) :],
    ]:
        for function in (pt.strided_slice, composite(pt.strided_slice)):
            np.testing.assert_array_equal(function(x, subscript).numpy(), x.numpy()[subscript], strict=True)


def test_an_input_that_changes_before_the_backward_pass_is_noticed_only_if_it_is_needed():
    x, scale = torch.ones(2, 3, requires_grad=True).clone(), torch.ones(3, requires_grad=True)
    needs_x, others = pt.modulate(x, scale), pt.modulate(x, scale.detach()) + pt.pad(x, (1, -1))
    x += 1
    others.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        needs_x.sum().backward()


def test_operators_use_as_many_threads_as_pytorch():
    before, ours, seen = torch.get_num_threads(), pullback.thread_count(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            _registration.run(lambda: seen.append(pullback.thread_count()))
    finally:
        torch.set_num_threads(before)
    assert seen == [1, 3]
    assert pullback.thread_count() == ours


X = torch.ones(2, 3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pt.modulate(X, torch.ones(3, 4)), "modulate: scale has shape [3, 4] but must be [2, 4]"),
        (
            lambda: pt.gated_residual(X, X[:, 0], X.half()),
            "gated_residual: branch has dtype float16 but must be float32",
        ),
        (lambda: pt.ada_norm(X.to("meta"), normalization="batch"), "normalization is 'batch' but must be one of"),
        (lambda: pt.pad(X, (4, 0), "reflect"), "pad: pad has (4, 0) for axis 2 of input, which has length 4"),
        (lambda: pt.pad(X.to("meta"), (4, 0), "reflect"), "pad: pad has (4, 0) for axis 2 of input"),
        (lambda: pt.pad(X, (1, 1), "reflect", 2.0), "pad: value is 2.0 but only constant padding takes one"),
        (lambda: pt.pad(X, (2**63 - 1, 2**63 - 1), "replicate"), "overflows 64 bits"),
        (lambda: pt.pad(X, (1, 1), value=torch.ones((), requires_grad=True)), "pad: value requires a gradient but"),
        (lambda: pt.strided_slice(X, 2), "subscript[0] is the index 2 but axis 0 has length 2"),
        (lambda: pt.sinkhorn(X), "sinkhorn: logits has shape [2, 3, 4] but"),
        (lambda: pt.mhc_expand(X, -1), "mhc_expand: streams is -1 but"),
        (lambda: pt.mhc_pre(X[0, 0], X, X, X), "mhc_pre: x has shape [4] but"),
        (lambda: pt.mhc_head(X, X[0], X, X), "mhc_head: fn has shape [3, 4] but must be [3, 12]"),
        (lambda: torch.ops.pullback.modulate(X, X[:, 0].to("meta"), None), "must share one device"),
    ],
)
def test_a_bad_call_is_refused_by_name(call, message):
    with pytest.raises(pullback.InvalidArgument, match=re.escape(message)):
        call()
