import pytest
import torch

from tests.support.training import assert_same, net, sgd
from torchbay import Engine, MisconfigurationException


def job(worker, scales, unscales):
    model, optimizer = worker.prepare(net(), sgd)
    loss = model(torch.ones(6)).mean()
    worker.backward(loss) if scales else loss.backward()
    worker.step(optimizer) if unscales else optimizer.step()
    return model.state_dict()


def test_loss_scaling_is_used_whole_or_not_at_all():
    engine = Engine(accelerator="cpu", precision="16-mixed")
    assert_same(engine.spawn(job, True, True)[0], engine.spawn(job, False, False)[0], 1e-6)
    with pytest.raises(MisconfigurationException, match=r"Call worker\.step"):
        engine.spawn(job, True, False)
    with pytest.raises(MisconfigurationException, match=r"Call worker\.backward"):
        engine.spawn(job, False, True)
