import importlib.util
import itertools
import json
import runpy
import types

import pytest
import torch

from tests.support.processes import ROOT, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not importlib.util.find_spec("transformers"), reason="needs transformers: run `tox -e slow`"
    ),
]

CAUSAL_LM, STEPS = ROOT / "docs/examples/causal_lm.py", 5


def test_it_learns_the_same_on_one_process_and_on_two():
    script = [ROOT / "docs/examples/fine_tune.py", "--accelerator", "cpu", "--devices"]
    one, two = (json.loads(python(*script, count).stdout) for count in (1, 2))
    assert one["val/accuracy"] > 0.8
    assert two == pytest.approx(one, abs=1e-4)


@pytest.fixture(scope="module")
def plain_loop():
    """The weights and the perplexity from whole batches, with the library's own loss."""
    from transformers import get_linear_schedule_with_warmup

    example = runpy.run_path(str(CAUSAL_LM))
    model, rows = example["pretrained"](), example["ROWS"]

    def loss_of(batch):
        labels = batch["ids"].masked_fill(batch["mask"] == 0, -100)
        return model(input_ids=batch["ids"], attention_mask=batch["mask"], labels=labels).loss

    optimizer = example["adamw"](types.SimpleNamespace(named=model.named_parameters))
    scheduler = get_linear_schedule_with_warmup(optimizer, 2, STEPS)
    before, lengths = model.lm_head.weight.clone(), []
    batches = example["loader"](example["TRAINING"], rows * example["ACCUMULATE"])
    for batch in itertools.islice(batches, STEPS):
        lengths += batch["mask"].sum(1).tolist()
        optimizer.zero_grad()
        loss_of(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    assert max(lengths) > 4 * min(lengths)
    assert (model.lm_head.weight - before).abs().max() > 2e-4
    with torch.no_grad():
        held_out = next(iter(example["loader"](example["HELD_OUT"], rows * 3)))
        return model.state_dict(), loss_of(held_out).exp().item()


@pytest.mark.parametrize("devices", [1, 2])
def test_the_language_model_gets_a_plain_loops_weights(tmp_path, plain_loop, devices):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = ["--accelerator", "cpu", "--devices", devices, "--steps", STEPS]
    result = json.loads(python(CAUSAL_LM, tmp_path, *options).stdout)
    weights, perplexity = plain_loop
    found = torch.load(tmp_path / "last.pt", mmap=True)["model"]
    # Tighter than 1e-4, which is as much as one step moves a weight.
    torch.testing.assert_close(dict(found), dict(weights), rtol=0, atol=2e-5)
    assert result["val/perplexity"] == pytest.approx(perplexity, rel=1e-4)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("train/lr")] == [1, 2, 3, 4, 5]
    assert [each.step for each in events.Scalars("val/variety")] == [4, 5]
    assert 0 < result["val/variety"] <= 1
    best = min(events.Scalars("val/perplexity"), key=lambda each: each.value)
    assert [str(each) for each in tmp_path.glob("best/*.pt")] == [result["best"]]
    assert result["best"].endswith(f"step-{best.step}.pt")
