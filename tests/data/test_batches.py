import collections
import dataclasses
import types
from collections.abc import Mapping

import attrs
import numpy as np
import pytest
import torch

from torchbay import ContractError
from torchbay.data.batches import count_samples, mover
from torchbay.data.joining import join

Pair = collections.namedtuple("Pair", "x label")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


@dataclasses.dataclass
class Derived:
    source: dataclasses.InitVar[torch.Tensor]
    x: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self, source):
        self.x = source


@attrs.frozen
class Private:
    _x: torch.Tensor


class OwnMapping(Mapping):
    def __init__(self, x, label):
        self._items = {"x": x, "label": label}

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class MovesInPlace:
    def __init__(self, x):
        self.store = {"x": x}

    def to(self, device):
        self.store["x"] = self.store["x"].to(device)


BATCHES = {
    "tensor": (lambda x: x, lambda b: b),
    "nested": (lambda x: ["text", {"a": (x, None)}], lambda b: b[1]["a"][0]),
    "frozen dataclass": (Frozen, lambda b: b.x),
    "init=False field": (Derived, lambda b: b.x),
    "attrs": (Private, lambda b: b._x),
    "namedtuple": (lambda x: Pair(x, "cat"), lambda b: b.x),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), lambda b: b["x"]),
    "deque": (lambda x: collections.deque([x], maxlen=2), lambda b: b[0]),
    "own constructor": (lambda x: OwnMapping(x, "cat"), lambda b: b["x"]),
    "UserDict": (lambda x: collections.UserDict(x=x), lambda b: b["x"]),
    "proxy": (lambda x: types.MappingProxyType({"x": x}), lambda b: b["x"]),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda b: b.x),
    "object with to": (MovesInPlace, lambda b: b.store["x"]),
}


@pytest.mark.parametrize(("build", "tensor_of"), BATCHES.values(), ids=BATCHES)
def test_a_batch_is_moved_as_its_own_type_and_the_original_is_untouched(build, tensor_of):
    tensor = torch.ones(5, 2)
    batch = build(tensor)
    moved = mover(torch.device("meta"))(batch)
    assert type(moved) is type(batch)
    assert tensor_of(moved).is_meta
    assert tensor_of(batch) is tensor
    assert count_samples(batch) == 5


@pytest.mark.parametrize(
    ("batch", "count"), [(["a", "b"], 2), ({"text": ["a"] * 3}, 3), (np.ones((4, 1)), 4), (7, 1)]
)
def test_batches_without_tensors_are_counted(batch, count):
    assert count_samples(batch) == count


def test_outputs_are_joined_inside_their_containers_and_put_in_order():
    def output(*rows):
        x = torch.tensor(rows)
        return {"pair": Pair(x, list(map(str, rows))), "columns": [x, x], "record": Frozen(x)}

    joined = join([output(2, 0), output(1)], [2, 1], order=[1, 2, 0])
    assert joined["pair"].label == ["0", "1", "2"]
    tensors = [joined["pair"].x, *joined["columns"], joined["record"].x]
    assert [each.tolist() for each in tensors] == [[0, 1, 2]] * 4


def test_ragged_rows_are_refused_but_a_list_of_them_is_joined():
    with pytest.raises(ContractError, match="Pad them"):
        join([torch.ones(2, 3), torch.ones(2, 4)], [2, 2])
    rows = join([[torch.ones(3), torch.ones(5)], [torch.ones(4)]], [2, 1])
    assert [len(row) for row in rows] == [3, 5, 4]
