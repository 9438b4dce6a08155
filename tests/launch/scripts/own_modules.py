"""Values changed in the script's own modules, and a model that one of them holds."""

import lab_config
import lab_late
import lab_train
import torch
from lab_run import train

from tests.support.training import net

lab_config.cfg.lr = 0.05
lab_config.SCALE = 0.5
lab_config.Defaults.momentum = 0.9
lab_config.Defaults.Optimizer.decay = 0.1
lab_config.activation = lambda x: torch.tanh(x)
lab_late.SHIFT = 0.25
lab_train.model = net()

train(lab_train.model, lab_train.step, lab_train.optimizer)
answer = lab_train.model.state_dict()
