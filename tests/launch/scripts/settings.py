"""torch's switches, logging and warning filters."""

import logging
import logging.handlers
import warnings

import torch
from lab_run import train

from tests.support.training import net

torch.backends.cuda.matmul.fp32_precision = "tf32"
torch.backends.cudnn.benchmark = True
torch.backends.mha.set_fastpath_enabled(False)
torch.autograd.set_detect_anomaly(True, check_nan=False)
torch.use_deterministic_algorithms(True, warn_only=True)
warnings.filterwarnings("error", "this is refused")
log, handler = logging.getLogger("experiment"), logging.handlers.BufferingHandler(1000)
log.addHandler(handler)
log.setLevel(logging.INFO)


def step(model, batch):
    log.debug("too fine")
    log.getChild("step").info("a batch of %d features", batch[0].shape[1], extra={"tag": 7})
    try:
        warnings.warn("this is refused", stacklevel=1)
        was_refused = False
    except UserWarning:
        was_refused = True
    flags = {
        "tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
        "benchmark": torch.backends.cudnn.benchmark,
        "no fast path": not torch.backends.mha.get_fastpath_enabled(),
        "anomalies": torch.is_anomaly_enabled() and not torch.is_anomaly_check_nan_enabled(),
        "deterministic": torch.is_deterministic_algorithms_warn_only_enabled(),
        "refused": was_refused,
    }
    assert all(flags.values()), flags
    return model(batch[0]).square().mean()


model = net()
train(model, step)
answer = model.state_dict()
assert {(each.name, each.getMessage(), each.tag) for each in handler.buffer} == {
    ("experiment.step", "a batch of 6 features", 7)
}
