"""Trains a small diffusion transformer with AdaLNZero to draw shapes, beside the same model in plain PyTorch."""

from types import ModuleType

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from training import Attention, Run, argument_parser, feed_forward, parse, plot_losses, train

SIZE = 16
PATCH = 4
SHAPES = ("disc", "ring", "square", "cross")
FREQUENCIES = 16


def draw_shapes(labels: Tensor) -> Tensor:
    """Images [B, 1, SIZE, SIZE] from -1 to 1, with the shapes at random places and of random sizes."""
    count = len(labels)
    centre = SIZE / 2 - 2 + 3 * torch.rand(2, count, 1, 1)
    radius = 4 + 2 * torch.rand(count, 1, 1)
    y, x = (torch.arange(SIZE)[:, None] - centre[0]).abs(), (torch.arange(SIZE) - centre[1]).abs()
    disc, square = torch.hypot(x, y) - radius, torch.maximum(x, y) - radius
    distances = torch.stack([disc, (disc + 1).abs() - 1, square, torch.maximum(square, torch.minimum(x, y) - 1.2)])
    return (-2 * distances[labels, torch.arange(count)]).clamp(-1, 1).unsqueeze(1)


def draw_batch(size: int) -> tuple[Tensor, ...]:
    labels = torch.randint(len(SHAPES), (size,))
    return draw_shapes(labels), labels, torch.randn(size, 1, SIZE, SIZE), torch.rand(size)


class DiffusionTransformer(nn.Module):
    """Learns the velocity on the straight path from noise, at time 0, to an image, at time 1.

    `layers` is `pullback.torch`, or a module with the same names.
    """

    def __init__(self, layers: ModuleType, dim: int = 96, depth: int = 3) -> None:
        super().__init__()
        self.patches = nn.Linear(PATCH**2, dim)
        self.positions = nn.Parameter(0.3 * torch.randn((SIZE // PATCH) ** 2, dim))
        self.labels = nn.Embedding(len(SHAPES), dim)
        self.times = nn.Sequential(nn.Linear(2 * FREQUENCIES, dim), nn.SiLU(), nn.Linear(dim, dim))
        blocks = [block for _ in range(depth) for block in (Attention(dim, is_causal=False), feed_forward(dim))]
        self.layers = nn.ModuleList(layers.AdaLNZero(block, dim) for block in blocks)
        self.pixels = nn.Linear(dim, PATCH**2)

    def velocity(self, images: Tensor, labels: Tensor, times: Tensor) -> Tensor:
        angles = times[:, None] * torch.logspace(0, 1.5, FREQUENCIES)
        condition = self.labels(labels) + self.times(torch.cat([angles.sin(), angles.cos()], -1))
        x = self.patches(F.pixel_unshuffle(images, PATCH).flatten(2).mT) + self.positions
        for layer in self.layers:
            x = layer(x, condition)
        return F.pixel_shuffle(self.pixels(x).mT.unflatten(2, (SIZE // PATCH, -1)), PATCH)

    def forward(self, images: Tensor, labels: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        return F.mse_loss(self.velocity(noise.lerp(images, times.view(-1, 1, 1, 1)), labels, times), images - noise)

    @torch.inference_mode()
    def sample(self, labels: Tensor, steps: int = 20) -> Tensor:
        images = torch.randn(len(labels), 1, SIZE, SIZE)
        for step in range(steps):
            images += self.velocity(images, labels, torch.full((len(labels),), step / steps)) / steps
        return images


def main(arguments: list[str] | None = None) -> tuple[Run, Run]:
    options = parse(argument_parser(__doc__, steps=1000, batch=32, output="diffusion_transformer.png"), arguments)
    ours, theirs = train(DiffusionTransformer, lambda: draw_batch(options.batch), options.steps, learning_rate=1e-3)

    samples = ours.model.sample(torch.arange(len(SHAPES)).repeat_interleave(4))
    sheet = samples.view(len(SHAPES), 4, SIZE, SIZE).transpose(1, 2).reshape(len(SHAPES) * SIZE, -1)
    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, pictures = figure.subplots(1, 2, width_ratios=[3, 2])
    plot_losses(losses, ours, theirs, "squared error of the velocity")
    losses.set_yscale("log")
    pictures.imshow(sheet.numpy(), cmap="gray", vmin=-1, vmax=1)
    pictures.set(title="samples", xticks=[], yticks=range(SIZE // 2, len(sheet), SIZE), yticklabels=SHAPES)
    figure.savefig(options.output)
    print(f"The plot is in {options.output}.")
    return ours, theirs


if __name__ == "__main__":
    main()
