"""Hooks, parametrizations, compiled code, and tensors that share memory."""

import torch
from lab_run import train
from torch import nn

from tests.support.training import net


def doubling(graph, inputs):
    """A compiler whose work shows in the results."""
    return lambda *args: [each * 2 for each in graph(*args)]


class Scale(nn.Module):
    def forward(self, x):
        return x * 0.25


model = net(Scale(), Scale())
block, head = model
nn.utils.parametrizations.weight_norm(block[0])
block[1].compile(backend=doubling)
block[2] = torch.compile(block[2], backend=doubling, fullgraph=True)
block[2].register_forward_hook(lambda module, inputs, output: output + 0.1)
mask = torch.tensor([[0.0], [1.0], [1.0]])
head.weight.register_hook(lambda gradient: gradient * mask)
head.bias.factor = 3.0
table = torch.zeros(2, 3)
row, array = table[1], table.numpy()


@torch.compile(backend=doubling)
def error(output, target):
    return (output - target).square().mean()


def step(model, batch):
    array[1] += 0.125
    return error(model(batch[0]) + model[1].bias.factor * 0.1, row.clone())


def halve(module, inputs):
    return (inputs[0] / 2,) if isinstance(module, nn.Tanh) else None


with nn.modules.module.register_module_forward_pre_hook(halve):
    train(model, step)
answer = model.state_dict()
