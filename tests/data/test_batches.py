import collections
import dataclasses
import sys
import types
import weakref
from collections.abc import Mapping

import attrs
import numpy as np
import pytest
import torch

from torchbay import ContractError
from torchbay.data.batches import count_samples, mover, pin
from torchbay.data.joining import join_batches, join_outputs
from torchbay.distributed.digests import digest
from torchbay.distributed.trees import tensors_by_path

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

    joined = join_outputs([output(2, 0), output(1)], [2, 1], order=[1, 2, 0])
    assert joined["pair"].label == ["0", "1", "2"]
    tensors = [joined["pair"].x, *joined["columns"], joined["record"].x]
    assert [each.tolist() for each in tensors] == [[0, 1, 2]] * 4


def test_ragged_rows_are_refused_but_a_list_of_them_is_joined():
    with pytest.raises(ContractError, match="Pad them"):
        join_outputs([torch.ones(2, 3), torch.ones(2, 4)], [2, 2])
    rows = join_outputs([[torch.ones(3), torch.ones(5)], [torch.ones(4)]], [2, 1])
    assert [len(row) for row in rows] == [3, 5, 4]


def test_a_list_as_long_as_its_items_is_refused():
    x = torch.arange(4.0).view(2, 2)
    with pytest.raises(ContractError, match="return a tuple"):
        join_outputs([list(x), list(x)], [2, 2])
    for columns in (tuple(x), [x, x[0]], [x[0], x[1].long()]):
        assert [len(each) for each in join_outputs([columns, columns], [2, 2])] == [4, 4]
    assert [len(each) for each in join_batches([list(x), list(x)], [2, 2])] == [4, 4]


def nested(depth, width=1):
    batch = torch.ones(3)
    for _ in range(depth):
        batch = [batch] * width
    return batch


def cyclic():
    batch = {"x": torch.ones(3)}
    batch["self"] = batch
    return batch


@pytest.mark.parametrize("build", [lambda: nested(5000), cyclic])
def test_a_batch_without_a_bottom_is_refused(build):
    assert count_samples(build()) == 3
    # Python 3.14 pickles as deep as its stack allows.
    assert digest(build()) is None or (sys.version_info >= (3, 14) and build is not cyclic)
    with pytest.raises(ContractError, match="100 levels deep, or contains itself"):
        mover(torch.device("meta"))(build())
    with pytest.raises(ContractError, match="100 levels deep"):
        join_outputs([build()], [3])


def test_a_part_that_is_held_very_many_times_is_visited_once():
    moved = mover(torch.device("meta"))(nested(60, width=2))
    assert moved[0] is moved[1]
    assert count_samples(moved) == 3


def test_only_dense_host_tensors_are_pinned(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: "pinned")
    others = [torch.ones(2).to_sparse(), torch.ones(2, device="meta")]
    pinned = pin({"dense": torch.ones(2), "others": others})
    assert pinned["dense"] == "pinned"
    assert list(map(id, pinned["others"])) == list(map(id, others))


def test_an_expanded_tensor_is_pinned_with_memory_for_each_element(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.stride)
    assert pin([torch.arange(3).expand(2, 3), torch.ones(2, 3).T]) == [(3, 1), (1, 3)]


def test_float64_becomes_float32_only_on_a_device_without_it(monkeypatch):
    batch, device, to = (
        {"x": torch.ones(2, dtype=torch.float64)},
        torch.device("meta"),
        torch.Tensor.to,
    )
    assert mover(device)(batch)["x"].dtype == torch.float64

    def refusing(tensor, *args, **kwargs):
        if tensor.dtype == torch.float64:
            raise TypeError("this device has no float64")
        return to(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", refusing)
    with pytest.warns(UserWarning, match="float64 tensor, which meta devices do not support"):
        assert mover(device)(batch)["x"].dtype == torch.float32


def test_a_digest_goes_by_value():
    def build(last):
        x = torch.arange(6.0).view(2, 3)
        return (
            Frozen(x.T),
            x.bfloat16().to_sparse(),
            x[0, 0],
            {"a", "b"},
            MovesInPlace(np.full(2, last)),
        )

    assert digest(build(1)) == digest(build(1)) != digest(build(2))


def test_a_walk_keeps_nothing_alive_until_a_garbage_collection():
    found = tensors_by_path({"x": [torch.ones(1)]})
    kept = weakref.ref(found["x", 0])
    del found
    assert kept() is None
