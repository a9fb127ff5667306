"""Trains a small language model with mHC in place of residual connections, beside the same model in plain PyTorch."""

from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from training import Attention, Run, argument_parser, feed_forward, parse, plot_losses, train

BYTES = 256
CONTEXT = 64
STREAMS = 4


class Transformer(nn.Module):
    """Predicts the next byte. `layers` is `pullback.torch`, or a module with the same names."""

    def __init__(self, layers: ModuleType, dim: int = 128, depth: int = 2) -> None:
        super().__init__()
        self.expand = layers.mhc_expand
        self.embedding = nn.Embedding(BYTES, dim)
        self.positions = nn.Parameter(torch.randn(CONTEXT, dim))
        blocks = [block for _ in range(depth) for block in (Attention(dim, is_causal=True), feed_forward(dim))]
        self.layers = nn.Sequential(*(layers.MHC(nn.Sequential(nn.LayerNorm(dim), it), dim, STREAMS) for it in blocks))
        self.head = nn.Sequential(layers.MHCHead(dim, STREAMS), nn.LayerNorm(dim), nn.Linear(dim, BYTES))

    def logits(self, text: Tensor) -> Tensor:
        x = self.embedding(text) + self.positions[: text.shape[1]]
        return self.head(self.layers(self.expand(x, STREAMS)))

    def forward(self, text: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())

    @torch.inference_mode()
    def continue_text(self, prompt: bytes, length: int) -> str:
        text = list(prompt)
        for _ in range(length):
            logits = self.logits(torch.tensor([text[-CONTEXT:]]))[0, -1]
            text.append(int(torch.multinomial((logits / 0.6).softmax(-1), 1)))
        return "".join(it if it.isprintable() else " " for it in bytes(text).decode(errors="replace"))


def read_text(path: Path | None) -> Tensor:
    data = path.read_bytes() if path else " ".join(" ".join(topics.values()).split()).encode()
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0)


def draw_batch(text: Tensor, size: int) -> Tensor:
    return text[torch.randint(len(text) - CONTEXT, (size, 1)) + torch.arange(CONTEXT + 1)].long()


def main(arguments: list[str] | None = None) -> tuple[Run, Run]:
    parser = argument_parser(__doc__, steps=500, batch=16, output="mhc_transformer.png")
    parser.add_argument("--text", type=Path, help="a file to learn from, in place of Python's own reference manual")
    options = parse(parser, arguments)
    try:
        text = read_text(options.text)
    except OSError as error:
        parser.error(f"--text: {error}")
    if len(text) <= CONTEXT:
        parser.error(f"--text has {len(text)} bytes but needs more than {CONTEXT}")

    ours, theirs = train(Transformer, lambda: (draw_batch(text, options.batch),), options.steps, learning_rate=2e-3)
    print("It writes:", ours.model.continue_text(bytes(text[:8].tolist()), min(options.steps, 200)))

    figure = Figure(figsize=(6, 4), layout="constrained")
    plot_losses(figure.subplots(), ours, theirs, "cross-entropy (nats per byte)")
    figure.savefig(options.output)
    print(f"The plot is in {options.output}.")
    return ours, theirs


if __name__ == "__main__":
    main()
