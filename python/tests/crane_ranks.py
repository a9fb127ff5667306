"""One rank of the test that trains through a simulation. It saves its gradients, and then runs the example."""

import torch
import torch.distributed as dist
from crane_controller import make_controller, miss
from crane_on_ranks import Rollout, main
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pullback.taichi as ti

BATCH = 4


def train(wrap, share=slice(None)):
    """Gives the gradients of each step."""
    ti.init(default_fp=ti.f64)
    torch.manual_seed(0)
    batches = 3 * torch.rand(2, BATCH, dtype=torch.float64)[:, share] - 1.5
    model = wrap(Rollout(make_controller().double(), batches.shape[1]))
    optimizer, gradients = torch.optim.SGD(model.parameters(), 0.01), []
    for targets in batches:
        optimizer.zero_grad()
        miss(model(targets), targets).backward()
        gradients.append([getattr(it.grad, "full_tensor", it.grad.clone)() for it in model.parameters()])
        optimizer.step()
    return gradients


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))

    def shard_each_layer(rollout):
        """Their weights are then gathered and freed at every step of the simulation."""
        for layer in rollout.controller[::2]:
            fully_shard(layer, mesh=mesh)
        return fully_shard(rollout, mesh=mesh)

    wrappers = {
        "DDP": DistributedDataParallel,
        "FSDP": lambda rollout: fully_shard(rollout, mesh=mesh),
        "FSDP by layer": shard_each_layer,
    }
    torch.save({name: train(wrap, slice(rank, None, 2)) for name, wrap in wrappers.items()}, f"{rank}.pt")
    main(["--steps", "12"])
    dist.barrier()
    dist.destroy_process_group()
