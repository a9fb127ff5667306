"""One rank of the test of DistributedDataParallel. It saves its weights in the folder that it is given."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch_cases import Model


def train(model, share):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    generator = torch.Generator().manual_seed(0)
    for _ in range(5):
        x, target = torch.randn(2, 4, 3, 6, generator=generator, dtype=torch.float64)[:, share]
        optimizer.zero_grad()
        (model(x, target.mean(1)) - target).square().mean().backward()
        optimizer.step()
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), Model().double()
    train(torch.nn.parallel.DistributedDataParallel(model), slice(rank, None, dist.get_world_size()))
    torch.save(model.state_dict(), Path(sys.argv[1]) / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
