"""`torch.compile` around a worker's calls."""

import pytest
import torch

from tests.support.training import assert_same, sgd
from torchbay import Engine

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::torch")]


def trained(worker, compiler, steps_inside):
    model, optimizer = worker.prepare(torch.nn.Linear(4, 4), sgd)

    @compiler
    def passes(batch):
        with worker.autocast():
            output = model(batch)
        loss = output.float().square().mean() / 100
        worker.backward(loss)
        if steps_inside:
            worker.step(optimizer)
        return loss.detach()

    for _ in range(3):
        passes(torch.ones(2, 4))
        if not steps_inside:
            worker.step(optimizer)
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs a Dynamo that traces backward")
@pytest.mark.parametrize(
    ("precision", "fullgraph"), [("32-true", True), ("32-true", False), ("16-mixed", False)]
)
def test_compiled_passes_train_as_eager_ones_do(precision, fullgraph):
    engine = Engine(accelerator="cpu", precision=precision)
    torch.compiler.reset()
    compiler = torch.compile(backend="eager", fullgraph=fullgraph)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        (compiled,) = engine.spawn(trained, compiler, not fullgraph)
    assert_same(compiled, engine.spawn(trained, lambda function: function, False)[0])
