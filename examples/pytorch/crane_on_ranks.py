"""Trains the crane's controller on several processes. Each simulates its share of the cranes.

torchrun --nproc-per-node=2 examples/pytorch/crane_on_ranks.py
"""

import torch
import torch.distributed as dist
from crane_controller import Cranes, make_controller, miss, plot
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from training import argument_parser, parse

import pullback.taichi as ti


class Rollout(nn.Module):
    """The wrappers expect one forward pass for each backward one, so they go around the whole simulation."""

    def __init__(self, controller: nn.Module, batch: int) -> None:
        super().__init__()
        self.controller = controller
        self.cranes = Cranes(batch)

    def forward(self, targets: Tensor) -> Tensor:
        return self.cranes.drive(self.controller, targets)


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, steps=150, batch=32, output="crane_on_ranks.png")
    parser.add_argument("--shard", action="store_true", help="use FSDP, and not DistributedDataParallel")
    options = parse(parser, arguments)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if options.batch % ranks:
        parser.error(f"--batch is {options.batch}, which {ranks} ranks cannot share evenly")
    ti.init(arch=ti.cpu)
    # All ranks draw the same weights and targets.
    torch.manual_seed(0)
    rollout = Rollout(make_controller(), options.batch // ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    model = fully_shard(rollout, mesh=mesh) if options.shard else DistributedDataParallel(rollout)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    losses = []
    for _ in range(options.steps):
        targets = (3 * torch.rand(options.batch) - 1.5)[rank::ranks]
        loss = miss(model(targets), targets)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        losses.append(total.item() / ranks)

    with torch.no_grad():
        path = model(torch.full([options.batch // ranks], 1.2))
    if rank == 0:
        print(f"The load missed by {losses[0] ** 0.5:.3f} m at first, and by {losses[-1] ** 0.5:.3f} m at last.")
        plot(losses, path[:, :, 0], 1.2).savefig(options.output)
        print(f"The plot is in {options.output}.")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    dist.destroy_process_group()
