"""Lightning's Trainer, set to do the work that ours does and no more."""

import lightning

from tests.benchmarks.problem import sgd

QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Module(lightning.LightningModule):
    def __init__(self, net, step):
        super().__init__()
        self.net, self._step = net, step

    def training_step(self, batch):
        return self._step(self.net, batch)

    def configure_optimizers(self):
        return sgd(self.parameters())
