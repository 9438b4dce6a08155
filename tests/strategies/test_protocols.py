"""Strategies as plug-ins: naming them, checking them, and the order of their calls."""

import contextlib
import re

import attrs
import pytest
import torch

from tests.support.backends import Host
from tests.support.processes import ROOT, python
from tests.support.training import net, sgd
from torchbay import ContractError, Engine, MisconfigurationException, Spec, strategies
from torchbay.strategies import DDP


@attrs.define
class Recording:
    label: str = "default"
    calls: list = attrs.Factory(list)

    def start(self, context):
        self.calls.append((self.label, context.device, context.target.world_size))
        return self

    def prepare(self, model):
        self.calls.append("prepare")

    def no_sync(self, model):
        self.calls.append("no_sync")
        return contextlib.nullcontext()

    def backward(self, backward):
        self.calls.append(float(backward.loss.detach()))
        backward.loss.backward()

    def before_step(self, step):
        self.calls.append(("before", len(step.models)))

    def after_step(self, step):
        self.calls.append("after")

    def close(self):
        self.calls.append("close")


def job(worker):
    (model, optimizer), _ = worker.prepare(net(), sgd), worker.prepare(net())
    with worker.no_sync(worker.prepare(model)):
        worker.backward(model[1].bias.sum() * 0 + 3, weight=2)
    worker.step(optimizer)
    optimizer.step()
    sgd([torch.zeros(1, requires_grad=True)]).step()


def test_the_calls_come_in_order_and_end_with_the_run():
    strategy = Recording()
    Engine(accelerator="cpu", strategy=strategy).spawn(job)
    sgd(net().parameters()).step()
    start, steps = ("default", torch.device("cpu"), 1), [("before", 1), "after"] * 2
    assert strategy.calls == [start, "prepare", "prepare", "no_sync", 6, *steps, "close"]


@pytest.mark.parametrize("given", ["Mine", "mine", " MINE ", "spec"])
def test_a_name_in_any_case_or_a_spec(given):
    built = []

    def factory(label):
        built.append(Recording(label))
        return built[-1]

    with strategies.registry.isolated():
        strategies.registry.register("Mine", factory, label="x")
        strategy = Spec.of(factory, "x") if given == "spec" else given
        Engine(accelerator="cpu", strategy=strategy).spawn(job)
    assert built[0].calls[0][0] == "x"


def test_a_backend_rules_on_built_in_strategies_and_others_rule_on_the_backend():
    class Lonely(Host):
        def supported_strategies(self):
            return ["single"]

    class Picky(Recording):
        def check_target(self, target):
            raise MisconfigurationException(f"not on {target.world_size}")

    with pytest.raises(MisconfigurationException, match="strategy='ddp' cannot run"):
        Engine(accelerator=Lonely(), strategy=DDP())
    with pytest.raises(MisconfigurationException, match="not on 2"):
        Engine(accelerator=Lonely(), devices=2, strategy=Picky()).spawn(print)


def test_what_is_no_strategy_is_refused_with_what_it_lacks():
    class Idle:
        def start(self, context):
            return object()

        def check_targets(self, target):
            pass

    with pytest.raises(ContractError, match="is a class, but an instance is needed"):
        Engine(accelerator="cpu", strategy=DDP)
    with pytest.raises(MisconfigurationException, match="strategy=3 is not a strategy"):
        Engine(accelerator="cpu", strategy=3)
    with pytest.warns(UserWarning, match="Did you mean 'check_target'"):
        engine = Engine(accelerator="cpu", strategy=Idle())
    with pytest.raises(ContractError, match=r"(?s)StrategyRuntime.*after_step.* is missing"):
        engine.spawn(print)


@pytest.mark.parametrize(
    "options",
    [
        {"bucket_cap_mb": 0},
        {"find_unused_parameters": "no"},
        {"comm_hook": "fp16"},
        {"comm_state": list},
    ],
)
def test_bad_settings_of_ddp_are_refused_at_once(options):
    with pytest.raises(MisconfigurationException, match=next(iter(options))):
        DDP(**options)


INSTALLED = """
import sys
from torchbay import strategies
print(*strategies.registry, strategies.registry.get("theirs").start(None), "torch" in sys.modules)
"""


def test_an_installed_strategy_is_listed_without_loading_torch(tmp_path):
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torchbay.strategies]\ntheirs = theirs:Theirs\n")
    (tmp_path / "theirs.py").write_text("class Theirs:\n    def start(self, context): return 7\n")
    listed = python("-c", INSTALLED, cwd=tmp_path).stdout
    assert listed == "single ddp fsdp deepspeed xla_spmd xla_ddp theirs 7 False\n"


def test_the_guides_strategy_is_short_and_uses_public_names_only():
    guide = (ROOT / "docs/custom-strategies.md").read_text("utf-8")
    source = re.search(r"```python\n(.*?)```", guide, re.S)[1]
    assert len(source.splitlines()) < 60
    assert set(re.findall(r"from (torchbay\S*)", source)) == {"torchbay", "torchbay.strategies"}
