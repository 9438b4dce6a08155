"""The peak resident memory of a process that trains a 100 MB model."""

import functools
import sys
import tempfile

from tests.benchmarks.ratios import interleaved, ratios
from tests.support.processes import python

STEPS = 10

# Not ru_maxrss, which a new process inherits from this one.
_SCRIPT = """
import pathlib, re, sys
from tests.benchmarks.problem import *

hidden = [nn.Linear(2048, 2048) for _ in range(6)]
model, batches = nn.Sequential(nn.Linear(64, 2048), *hidden), make_batches(int(sys.argv[1]))
if sys.argv[2]:
    from torchbay import Trainer
    trainer = Trainer(accelerator="cpu", checkpoint_dir=sys.argv[2], checkpoint_every=5)
    trainer.fit(model, batches, step=step, optimizer=sgd)
else:
    plain_loop(model, sgd(model.parameters()), batches)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def peak_kibibytes(steps, fits):
    with tempfile.TemporaryDirectory() as folder:
        return int(python("-c", _SCRIPT, steps, folder if fits else "").stdout)


def measure():
    if sys.platform != "linux":
        print("Peak memory is read from /proc, so it is measured on Linux only.", file=sys.stderr)
        return
    contenders = {
        "plain loop, no checkpoints": functools.partial(peak_kibibytes, STEPS, fits=False),
        "torchbay Trainer": functools.partial(peak_kibibytes, STEPS, fits=True),
        "torchbay Trainer, 10 times the steps": functools.partial(
            peak_kibibytes, 10 * STEPS, fits=True
        ),
    }
    yield from ratios("Peak memory", interleaved(contenders, 3), "MiB", 1 / 1024)
