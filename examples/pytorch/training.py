"""What the two transformers share: their blocks, and a loop that trains Pullback's model beside the plain one."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import plain
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from torch import Tensor, nn
from tqdm import trange

import pullback.torch


class Attention(nn.Module):
    def __init__(self, dim: int, is_causal: bool, heads: int = 4) -> None:
        super().__init__()
        self.is_causal = is_causal
        self.heads = heads
        self.inputs = nn.Linear(dim, 3 * dim, bias=False)
        self.output = nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.inputs(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)
        return self.output(y.transpose(1, 2).flatten(2))


def feed_forward(dim: int) -> nn.Module:
    return nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))


@dataclass
class Run:
    """A model that returns its loss, and the record of its training."""

    model: nn.Module
    learning_rate: float
    losses: list[float] = field(default_factory=list)
    seconds: float = 0

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.learning_rate, fused=True)

    def step(self, batch: tuple[Tensor, ...]) -> None:
        start = time.perf_counter()
        loss = self.model(*batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())
        self.seconds += time.perf_counter() - start


def train(
    build: Callable[[ModuleType], nn.Module], draw: Callable[[], tuple[Tensor, ...]], steps: int, learning_rate: float
) -> tuple[Run, Run]:
    """Builds a model from each module of layers, and trains both from the same weights on the same batches."""
    torch.manual_seed(0)
    ours, theirs = Run(build(pullback.torch), learning_rate), Run(build(plain), learning_rate)
    theirs.model.load_state_dict(ours.model.state_dict())
    with trange(steps, desc="training") as bar:
        for _ in bar:
            batch = draw()
            ours.step(batch)
            theirs.step(batch)
            bar.set_postfix(loss=f"{ours.losses[-1]:.4f}", plain=f"{theirs.losses[-1]:.4f}", refresh=False)
    gap = max(abs(a - b) / b for a, b in zip(ours.losses, theirs.losses, strict=True))
    print(f"The loss went from {ours.losses[0]:.4f} to {ours.losses[-1]:.4f}, within {gap:.1e} of plain PyTorch's.")
    print(
        f"A step took {1e3 * ours.seconds / steps:.0f} ms, and {1e3 * theirs.seconds / steps:.0f} ms in plain PyTorch."
    )
    return ours, theirs


def plot_losses(axes: Axes, ours: Run, theirs: Run, label: str) -> None:
    axes.plot(theirs.losses, color="0.75", linewidth=4, label="plain PyTorch")
    axes.plot(ours.losses, color="C0", linewidth=1, label="Pullback")
    axes.set(xlabel="step", ylabel=label)
    axes.legend()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def argument_parser(description: str | None, steps: int, batch: int, output: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=positive, default=steps, help="training steps")
    parser.add_argument("--batch", type=positive, default=batch, help="samples in each step")
    parser.add_argument("--output", type=Path, default=Path(output), help="where the plot goes")
    return parser


def parse(parser: argparse.ArgumentParser, arguments: list[str] | None) -> argparse.Namespace:
    options = parser.parse_args(arguments)
    if not options.output.parent.is_dir():
        parser.error(f"--output is in {options.output.parent}, which is not a folder")
    return options
