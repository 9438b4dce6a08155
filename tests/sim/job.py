"""A script for two devices that makes the default group itself, as Ray Train's workers do."""

import torch
import torch.distributed as dist
from torch import nn

from tests.support.training import assert_same, fit, loader, net
from torchbay import resolve


def check_collectives(rank, device):
    host_group = dist.new_group(backend="gloo")

    total, least, most, sent, *gathered = (torch.tensor([rank + 1.0]).to(device) for _ in range(6))
    dist.all_gather(gathered, total)
    dist.all_reduce(total, async_op=True).wait()
    dist.all_reduce(least, dist.ReduceOp.MIN)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    dist.broadcast(sent, src=1)
    dist.barrier()
    assert torch.cat([total, least, most, sent, *gathered]).tolist() == [3, 1, 2, 2, 1, 2]

    count = torch.tensor(2 * rank, device=device)
    dist.all_reduce(count, dist.ReduceOp.AVG)
    assert count.item() == 1

    for group in (None, host_group):
        ranks = [None, None]
        dist.all_gather_object(ranks, rank, group=group)
        assert ranks == [0, 1]

    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to(device))
    for _ in range(3):  # the second step rebuilds the buckets
        model.zero_grad()
        model(torch.full((1, 1), rank + 1.0, device=device)).sum().backward()
        assert model.module.weight.grad.item() == 1.5

    message = torch.tensor([rank + 5.0], device=device)
    dist.recv(message, 0) if rank else dist.send(message, 1)
    assert message.item() == 5


if __name__ == "__main__":
    device = torch.device("sim", torch.accelerator.current_device_index())
    wanted, _ = torch.load("wanted.pt", weights_only=False)
    dist.init_process_group(device_id=device)
    assert (dist.get_rank(), resolve().name) == (device.index, "sim")
    check_collectives(dist.get_rank(), device)
    assert_same(fit(net(), loader(16, 4), loader(5, 2))[0], wanted, 1e-6)
    dist.barrier()
    dist.destroy_process_group()
