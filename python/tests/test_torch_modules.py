"""The modules of `pullback.torch`, and whole models that use them."""

import copy
import importlib
import io
import os
import re
import subprocess
import sys

import pytest
import torch
from support import ROOT
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_cases import QUIET, Model, model_inputs, results_and_gradients

import pullback
import pullback.torch as pt

pytestmark = QUIET


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "pytorch")
    return importlib.import_module


def everything(model, inputs, function=None, **options):
    return results_and_gradients(function or model, inputs, model.parameters(), **options)


@pytest.mark.parametrize("inputs_need_gradients", [True, False])
def test_a_model_agrees_with_plain_pytorch(example, inputs_need_gradients):
    ours, theirs = Model().double(), Model(example("plain")).double()
    theirs.load_state_dict(ours.state_dict())
    inputs = [it.requires_grad_(inputs_need_gradients) for it in model_inputs(torch.float64)]
    assert_close(everything(ours, inputs), everything(theirs, inputs))


def test_a_gradient_penalty_agrees_with_plain_pytorch(example):
    def penalty_gradients(model):
        inputs = model_inputs(torch.float64)
        y = model(*inputs)
        slopes = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(y.sum() + sum(it.square().sum() for it in slopes), [*inputs, *model.parameters()])

    ours, theirs = Model().double(), Model(example("plain")).double()
    theirs.load_state_dict(ours.state_dict())
    assert_close(penalty_gradients(ours), penalty_gradients(theirs))


def test_a_model_follows_finite_differences_in_both_modes():
    assert torch.autograd.gradcheck(
        Model().double(), model_inputs(torch.float64), check_forward_ad=True, fast_mode=True
    )


@pytest.mark.parametrize("block", [torch.ones_like, torch.relu_, lambda x: x], ids=["ignores", "in_place", "identity"])
def test_a_block_may_ignore_change_or_return_its_input(block):
    model = Model().double().requires_grad_(False)
    for layer in (model.conditioned, model.connected, model.again):
        del layer.block
        layer.block = block
    assert torch.autograd.gradcheck(model, model_inputs(torch.float64), fast_mode=True)


@pytest.mark.parametrize("streams", [1, 4])
def test_new_layers_behave_like_plain_residual_connections(streams):
    torch.manual_seed(0)
    x, block = torch.randn(2, 5, 32), nn.Linear(32, 32)
    y = pt.MHCHead(32, streams)(pt.MHC(block, 32, streams)(pt.mhc_expand(x, streams)))
    assert (y - (x + block(x))).norm() < 0.03 * y.norm()
    assert torch.equal(pt.AdaLNZero(block, 32, 7)(x, torch.randn(2, 7)), x)


def test_further_arguments_go_to_the_block():
    seen = []

    def block(x, *args, **kwargs):
        seen.append((args, kwargs))
        return x

    pt.MHC(block, 4, 2)(torch.ones(2, 4), 1, mask=2)
    pt.AdaLNZero(block, 4)(torch.ones(2, 4), torch.ones(4), 1, mask=2)
    assert seen == [((1,), {"mask": 2})] * 2


def test_a_model_survives_saving_and_copying():
    model, inputs, file = Model(), model_inputs(), io.BytesIO()
    assert list(model.again.state_dict()) == ["fn", "scale", "base", "block.weight", "block.bias"]
    torch.save(model, file)
    file.seek(0)
    for other in (torch.load(file, weights_only=False), copy.deepcopy(model)):
        assert torch.equal(other(*inputs), model(*inputs))


def test_mhc_saves_no_large_tensor_but_its_input_and_the_output_of_its_block():
    x, outputs, saved = torch.randn(64, 4, 128, requires_grad=True), [], []

    def block(h):
        outputs.append(h + 1)
        return outputs[0]

    layer = pt.MHC(block, 128)
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        layer(x)
    large = {it.data_ptr() for it in saved if it.numel() >= 64 * 128}
    assert large == {x.data_ptr(), outputs[0].data_ptr(), layer.fn.data_ptr()}


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_no_gradient(use_reentrant):
    models = Model(), Model()
    models[0](*model_inputs()).sum().backward()
    checkpoint(models[1], *model_inputs(), use_reentrant=use_reentrant).sum().backward()
    assert_close(*([it.grad for it in model.parameters()] for model in models), rtol=0, atol=0)


def test_a_model_runs_in_inference_mode_and_on_another_device():
    expected = everything(Model(), model_inputs())
    with torch.inference_mode():
        assert torch.equal(Model()(*model_inputs()), expected[0])
    elsewhere = everything(Model().to("meta"), model_inputs(device="meta"))
    assert [it.shape for it in elsewhere] == [it.shape for it in expected]


@pytest.mark.parametrize("how", ["autocast", "autocast from bfloat16", "cast"])
def test_a_model_trains_in_bfloat16(how):
    expected = everything(Model(), model_inputs())
    dtype = torch.float32 if how == "autocast" else torch.bfloat16
    model = Model().to(dtype if how == "cast" else torch.float32)
    results = everything(model, model_inputs(dtype), torch.autocast("cpu", enabled=how != "cast")(model))
    assert results[0].dtype == dtype
    assert not torch.equal(results[0].float(), expected[0])
    for result, exact in zip(results, expected, strict=True):
        assert (result - exact).norm() < 0.05 * exact.norm() + 0.02


def test_a_model_compiles_into_one_graph_for_any_length():
    model = Model()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (4, 5):
        inputs = model_inputs(length=length)
        with torch.compiler.set_stance("default" if length == 4 else "fail_on_recompile"):
            assert_close(everything(model, inputs, compiled), everything(model, inputs))


def test_a_model_compiles_with_inductor():
    model, inputs = Model(), model_inputs()
    assert_close(everything(model, inputs, torch.compile(model, fullgraph=True)), everything(model, inputs))


def test_a_block_may_break_the_graph():
    model, inputs = Model(), model_inputs()
    expected = everything(model, inputs)
    for layer in (model.conditioned, model.connected):
        layer.block.forward = torch.compiler.disable(layer.block.forward)
    torch.compiler.reset()
    assert_close(everything(model, inputs, torch.compile(model, backend="aot_eager")), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pt.MHC(torch.tanh, 8, 0), "MHC: streams is 0 but must be a positive integer"),
        (lambda: pt.MHC(8, 4), "MHC: block is of type int but must be a module or a function"),
        (lambda: pt.MHC(torch.tanh, 8)(torch.ones(2, 5, 8)), "MHC: x has shape [2, 5, 8] but must be [..., 4, 8]"),
        (lambda: pt.MHC(nn.Linear(8, 2), 8)(torch.ones(4, 8)), "MHC: the block returned shape [2] but must keep"),
        (lambda: pt.MHC(nn.GRU(8, 8), 8)(torch.ones(1, 4, 8)), "MHC: the block returned a tuple but must return one"),
        (lambda: pt.AdaLNZero(torch.tanh, 8)(torch.ones(8), torch.ones(8)), "x has shape [8] but must be [..., L, 8]"),
        (
            lambda: pt.AdaLNZero(torch.tanh, 8, 3)(torch.ones(2, 5, 8), torch.ones(2, 8)),
            "AdaLNZero: condition has shape [2, 8] but must be [2, 3]",
        ),
    ],
)
def test_misuse_is_refused_by_name(call, message):
    with pytest.raises((pullback.InvalidArgument, TypeError), match=re.escape(message)):
        call()


def python(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT / "python")}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


def test_two_ranks_train_like_one_process(tmp_path):
    launcher = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    python(*launcher.split(), "--local-addr=127.0.0.1", ROOT / "python" / "tests" / "torch_ranks.py", tmp_path)

    expected = importlib.import_module("torch_ranks").train(Model().double(), slice(None)).state_dict()
    assert not torch.equal(expected["again.fn"], Model().double().again.fn)
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


def padded_sum(value):
    x = torch.tensor(float(value)).expand(1024, 1024)
    return pullback.pad(x.numpy(), (1, 1), "replicate").sum() + pt.pad(x, (1, 1), "replicate").sum()


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_loader_workers_that_fork_after_threads_have_run_do_not_hang():
    pullback.set_thread_count(2)
    try:
        expected = [padded_sum(value) for value in range(4)]
        loader = torch.utils.data.DataLoader(
            range(4), None, collate_fn=padded_sum, num_workers=2, multiprocessing_context="fork", timeout=120
        )
        assert list(loader) == expected
    finally:
        pullback.set_thread_count(0)


@pytest.mark.parametrize("name", ["mhc_transformer", "diffusion_transformer"])
def test_an_example_learns_along_the_loss_curve_of_plain_pytorch(example, name, tmp_path, capsys):
    plot = tmp_path / "plot.png"
    ours, theirs = example(name).main(["--steps", "20", "--batch", "4", "--output", str(plot)])
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-3)
    assert sum(ours.losses[-5:]) < 0.9 * sum(ours.losses[:5])
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "20/20" in capsys.readouterr().err
