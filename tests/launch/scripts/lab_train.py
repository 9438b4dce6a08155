"""A project's training code, which workers import afresh."""

import os

import lab_config
import torch
from lab_config import Defaults, cfg

model = torch.nn.Linear(6, 3)


def optimizer(parameters):
    assert cfg is lab_config.cfg
    assert f"process {os.getpid()}" == lab_config.PROCESS
    decay = Defaults.Optimizer.decay
    return torch.optim.SGD(parameters, lab_config.rate(), Defaults.momentum, weight_decay=decay)


def step(_, batch):
    import lab_late

    assert (int(lab_config.VARIABLES.get("RANK", "0")) == 0) == lab_config.IS_MAIN
    output = lab_config.activation(model(batch[0])) + lab_late.SHIFT
    return lab_config.SCALE * output.square().mean()
