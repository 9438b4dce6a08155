"""What the run changes besides the weights."""

import random

import torch
from lab_run import train
from torch import nn
from torch.optim.swa_utils import AveragedModel

from tests.support.training import net, step


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.table, self.widths, self.total = 0, None, [], torch.zeros(())
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.register_buffer("growing", torch.zeros(0))
        self.register_buffer("late", None)

    def forward(self, x):
        self.calls += 1
        self.unsaved += 1
        self.growing = torch.arange(float(self.calls))
        self.late = torch.ones(2)
        self.table, self.new = self.growing * 2, self.growing * 3
        self.widths.append(x.shape[1])
        self.total += 2
        return x


class Average:
    def __init__(self, model, averages):
        self.model, self.averages, self.generator = model, averages, random.Random(0)

    def on_step_end(self, event):
        global last_step
        self.averages[0].update_parameters(self.model[1])
        self.generator.random()
        self.trained = event.model
        steps.append(last_step := event.step)


model, steps, last_step = net(Counter()), [], 0
average = AveragedModel(model[1])
callback = Average(model, [average])
train(model, step, callbacks=[callback])
assert callback.trained is model
answer = {
    **dict(model.named_buffers()),
    **average.state_dict(),
    **{name: getattr(model[0][1], name) for name in ("table", "new", "total")},
    "widths": torch.tensor(model[0][1].widths),
    "numbers": torch.tensor([model[0][1].calls, last_step, *steps, callback.generator.random()]),
}
