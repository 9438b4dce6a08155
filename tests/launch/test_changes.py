"""A worker's changes, with a copy in this process standing for the worker's."""

import collections
import copy
import threading

import attrs
import numpy as np
import torch
from torch import nn

from torchbay.launch.changes import Watch


@attrs.define
class Slotted:
    count: int = 0


class Recorder:
    def __init__(self, model):
        self.layer, self.old = model[0], 1
        self.rows, self.recent = [{"a": [1]}], collections.deque(maxlen=2)
        self.kept, self.replaced = torch.zeros(2), torch.zeros(2)
        self.array, self.slotted, self.names = np.zeros(2), Slotted(), set()
        self.by_name = collections.defaultdict(list)


def after(work):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    roots = [model, Recorder(model)]
    held = copy.copy(roots[1])
    copies = copy.deepcopy(roots)
    watch = Watch(copies, copies[0])
    work(*copies)
    return *roots, held, watch.changes().apply(roots)


def test_what_was_changed_in_place_is_changed_in_place_and_nothing_else():
    def work(model, own):
        own.rows[0]["a"].append(2)
        own.rows.insert(0, own.array)
        own.recent.extend("abc")
        own.kept.data += 1
        own.replaced = torch.ones(3)
        own.array[0], own.slotted.count, own.layer = 5, 1, model[1]
        own.by_name["x"].append(model[0].weight)
        own.names.add("n")
        del own.old

    model, recorder, held, lost = after(work)
    assert (lost, hasattr(recorder, "old")) == ([], False)
    assert held.rows[0] is held.array
    assert held.rows[1] == {"a": [1, 2]}
    assert (list(held.recent), held.names, held.slotted) == (["b", "c"], {"n"}, Slotted(1))
    assert (held.kept.tolist(), held.array.tolist()) == ([1, 1], [5, 0])
    assert (held.replaced.tolist(), recorder.replaced.tolist()) == ([0, 0], [1, 1, 1])
    assert recorder.layer is model[1]
    assert held.by_name["x"][0] is model[0].weight


def test_what_cannot_come_back_is_named_and_the_rest_still_does():
    def work(model, own):
        own.lock, own.old = threading.Lock(), 2
        own.rows[0]["a"].append(own.lock)

    _, recorder, _, lost = after(work)
    assert [each.name for each in lost] == ["Recorder.lock", "Recorder.rows[0]['a']"]
    assert recorder.old == 2


def test_what_only_a_step_changes_is_named_and_left_as_it_was():
    def build():
        model, teacher = nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 1)
        recorder, losses, total, count = Recorder(model), [], torch.zeros(()), 0

        def step():
            nonlocal count
            count += 1
            losses.append(1)
            total.add_(1)
            recorder.rows.append(2)
            model.train()[0].weight.data.add_(1)
            teacher.eval().register_forward_hook(print)

        return [model, recorder, step], losses

    (own, losses), ((model, recorder, step), _) = build(), build()
    watch = Watch([model, recorder], model, [step])
    step()
    lost = watch.changes().apply(own)
    assert sorted(each.name for each in lost) == ["count", "losses", "total"]
    assert (losses, own[1].rows[-1]) == ([], 2)
