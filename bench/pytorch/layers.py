"""Times the layers of pullback.torch, forward and backward, against eager PyTorch and torch.compile.

The results must agree before they are timed, in turns. PULLBACK_THREADS sets the thread count for both.
"""

import argparse
import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import harness
import plain
import torch
from mhc_transformer import Transformer, draw_batch, read_text
from torch import Tensor, nn
from training import Run

import pullback.torch


@torch.library.custom_op("bench::touch", mutates_args=["x"])
def touch(x: Tensor) -> None:
    """Does nothing, but the compiler must assume that it rewrites `x`."""


def touched(x: Tensor) -> Tensor:
    x = x.clone()  # Inductor fuses this into whatever makes x, so it costs no pass over memory.
    touch(x)
    return x


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return touched(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return touched(grad)


def identity(x: Tensor) -> Tensor:
    """A block that takes no time, and that torch.compile can neither see through nor has to break its graph for."""
    return Opaque.apply(x) if torch.compiler.is_compiling() else x


def variants(name: str, model: nn.Module, options: argparse.Namespace) -> dict[str, nn.Module]:
    models = {} if options.compile_only else {f"{name} eager": model}
    if not options.eager_only:
        models[f"{name} compiled"] = torch.compile(copy.deepcopy(model), fullgraph=True, dynamic=False)
    return models


def best(times: dict[str, float], name: str) -> float:
    return min(seconds for contestant, seconds in times.items() if contestant.startswith(name))


def saved_megabytes(layer: nn.Module, inputs: list[Tensor]) -> float:
    """What a forward pass keeps for the backward pass, apart from parameters."""
    sizes = {}

    def record(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        kept = layer(*inputs)
    del kept
    parameters = {it.data_ptr() for it in layer.parameters()}
    return sum(size for address, size in sizes.items() if address not in parameters) / 1e6


def time_layer(ours: nn.Module, theirs: nn.Module, inputs: list[Tensor], options: argparse.Namespace) -> dict[str, Any]:
    theirs.load_state_dict(ours.state_dict())
    inputs = [it.requires_grad_() for it in inputs]
    grad = torch.randn_like(inputs[0])

    def step(layer: nn.Module) -> tuple[Tensor, ...]:
        y = layer(*inputs)
        return y, *torch.autograd.grad(y, [*inputs, *layer.parameters()], grad)

    layers = variants("PyTorch", theirs, options)
    peers = {name: functools.partial(step, layer) for name, layer in layers.items()}
    for name, call in peers.items():
        results = call()
        if not options.compile_only:
            harness.require_agreement(name, step(ours), results, grad.dtype)
    if options.compile_only:
        return {}
    times = harness.race([{"Pullback": lambda: step(ours)}, peers], seconds=2, fewest_rounds=7)
    saved = {name: saved_megabytes(layer, inputs) for name, layer in {"Pullback": ours, **layers}.items()}
    return {"seconds": times, "saved_megabytes": saved}


def mhc_layer(dtype: torch.dtype, options: argparse.Namespace) -> dict[str, Any]:
    ours, theirs = (layers.MHC(identity, 2048, 4) for layers in (pullback.torch, plain))
    return time_layer(ours, theirs, [torch.randn(1024, 4, 2048, dtype=dtype)], options)


def ada_ln_zero(dtype: torch.dtype, options: argparse.Namespace) -> dict[str, Any]:
    ours, theirs = (layers.AdaLNZero(identity, 1152).to(dtype) for layers in (pullback.torch, plain))
    nn.init.normal_(ours.modulation.weight, std=1 / math.sqrt(1152))
    inputs = [torch.randn(4, 1024, 1152, dtype=dtype), torch.randn(4, 1152, dtype=dtype)]
    result = time_layer(ours, theirs, inputs, options)
    if result:
        # Every contestant leaves this product to PyTorch, which bounds the ratio.
        linear, grad = theirs.modulation, torch.randn(4, 3 * 1152, dtype=dtype)
        sources = [inputs[1], *linear.parameters()]
        alone = {"linear layer alone": lambda: torch.autograd.grad(linear(inputs[1]), sources, grad)}
        result["seconds"] |= harness.race([alone], seconds=0.2, fewest_rounds=7)
    return result


class Residual(nn.Module):
    def __init__(self, block: nn.Module, dim: int, streams: int) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)


class Autocast(nn.Module):
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype

    def forward(self, text: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.model(text)


def training_step(dtype: torch.dtype, options: argparse.Namespace) -> dict[str, Any]:
    """The example's model and optimiser. bfloat16 is by autocast."""
    one_stream = SimpleNamespace(MHC=Residual, MHCHead=nn.Identity, mhc_expand=lambda x, streams: x)
    kinds = {"Pullback": pullback.torch, "PyTorch": plain, "residual": one_stream}
    models = {name: Autocast(Transformer(layers), dtype) for name, layers in kinds.items()}
    models["PyTorch"].load_state_dict(models["Pullback"].state_dict())
    batch = (draw_batch(read_text(None), 16),)
    sides = [{name: Run(it, 1e-3) for name, it in variants(*pair, options).items()} for pair in models.items()]
    for side in sides:
        for run in side.values():
            for _ in range(1 if options.compile_only else 3):
                run.step(batch)
    if options.compile_only:
        return {}
    expected = torch.tensor(sides[0]["Pullback eager"].losses)
    for name, run in (sides[0] | sides[1]).items():
        harness.require_agreement(name, [expected], [torch.tensor(run.losses)], dtype)

    steps = [{name: functools.partial(run.step, batch) for name, run in side.items()} for side in sides]
    times = harness.race(steps, seconds=4, fewest_rounds=7)
    overhead = {name: best(times, name) / best(times, "residual") - 1 for name in ("Pullback", "PyTorch")}
    return {"seconds": times, "overhead_over_residual": overhead}


@dataclass
class Row:
    name: str
    target: float
    measure: Callable[[torch.dtype, argparse.Namespace], dict[str, Any]]
    dtype: torch.dtype

    @property
    def label(self) -> str:
        return f"{self.name}, {harness.name_of(self.dtype)}"


ROWS = [
    Row(*row, dtype)
    for row in [
        ("MHC layer [1024, 4, 2048]", 4, mhc_layer),
        ("AdaLNZero [4, 1024, 1152]", 2, ada_ln_zero),
        ("mHC transformer training step", 1, training_step),
    ]
    for dtype in (torch.float32, torch.bfloat16)
]


def main() -> None:
    options = harness.parse_options(__doc__)
    results = []
    for row in harness.chosen(ROWS, options):
        torch.manual_seed(0)
        torch.compiler.reset()
        print(row.label, flush=True)
        if not (result := row.measure(row.dtype, options)):
            continue
        speedup = best(result["seconds"], "PyTorch") / best(result["seconds"], "Pullback")
        for name, seconds in result["seconds"].items():
            saved = result.get("saved_megabytes", {}).get(name)
            print(f"  {name:<20}{1e3 * seconds:>8.2f} ms" + ("" if saved is None else f"{saved:>8.1f} MB saved"))
        for name, overhead in result.get("overhead_over_residual", {}).items():
            print(f"  {name} takes {overhead:.0%} longer than with plain residual connections")
        print(f"  {speedup:.2f}x as fast as PyTorch at its best (target {row.target}x)", flush=True)
        results.append({"layer": row.name, "dtype": harness.name_of(row.dtype), "speedup": speedup, **result})
    harness.write_json(options, results=results)


if __name__ == "__main__":
    main()
