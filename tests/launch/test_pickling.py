"""What crosses into a worker, read back in this process."""

import functools
import linecache
import mmap
import sys
import threading
import traceback
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from torchbay import MisconfigurationException
from torchbay.launch import file_maps, pickling
from torchbay.launch.memory import open_arena


def sent(value):
    with open_arena() as arena:
        return pickling.load(pickling.pack("It", value, arena), arena.fileno())[0]


def returned(value):
    return pickling.load(pickling.pack("It", value))[0]


def arena_bytes(value):
    with open_arena() as arena:
        return len(pickling.pack("It", value, arena).contents)


slices = st.builds(slice, st.integers(0, 40), st.integers(0, 40), st.integers(1, 7))


@settings(max_examples=40)
@given(st.lists(st.tuples(slices, slices, st.booleans()), min_size=1, max_size=4), st.booleans())
def test_views_share_in_the_copy_what_they_share_here(cuts, is_result):
    base = torch.arange(1600.0).reshape(40, 40)
    views = [base.numpy()[a, b][::-1] if is_array else base[a, b].t() for a, b, is_array in cuts]
    copies = (returned if is_result else sent)(views)
    for group in (views, copies):
        for each in group:
            each += 1000
    assert [each.tolist() for each in copies] == [each.tolist() for each in views]


class Marked(nn.Parameter):
    pass


@pytest.mark.parametrize("cross", [sent, returned])
def test_every_kind_of_tensor_and_array_arrives(cross):
    raw = torch.arange(64, dtype=torch.uint8)
    tensors = [
        torch.eye(3).to_sparse(),
        torch.tensor(1 + 2j).conj(),
        torch.ones(2, dtype=torch.bfloat16).expand(3, 2),
        torch.empty(0, 4),
        raw[1:],
        raw[4:].view(torch.int32),
        Marked(torch.ones(2)),
    ]
    copies = cross(tensors)
    torch.testing.assert_close(copies, tensors, rtol=0, atol=0)
    assert [(type(each), each.requires_grad) for each in copies] == [
        (type(each), each.requires_grad) for each in tensors
    ]
    assert cross(nn.Linear(2, 2, device="meta")).weight.is_meta
    arrays = [
        np.array(["a", "bc"]),
        np.array([{}, 1]),
        np.array(3),
        np.ones(2, "i2,f8"),
        np.array(["2020-01-01"], "M8[D]"),
        np.frombuffer(b"abc", np.uint8),
    ]
    for copy, array in zip(cross(arrays), arrays, strict=True):
        assert (copy.tolist(), copy.dtype) == (array.tolist(), array.dtype)
        assert copy.flags.writeable == array.flags.writeable


def test_bytes_go_once_and_a_write_stays_with_its_worker():
    data = torch.zeros(2**16)
    assert arena_bytes([data, list(data.split(100)), data.numpy()]) == data.nbytes
    assert arena_bytes(data[:4]) == 16
    with open_arena() as arena:
        payload = pickling.pack("It", data, arena)
        first, second = (pickling.load(payload, arena.fileno())[0] for _ in range(2))
    first += 1
    assert (second.sum(), data.sum(), len(payload.pickled) < 1000) == (0, 0, True)


def test_a_buffer_can_still_be_resized():
    assert len(sent(nn.BatchNorm1d(1000)).running_mean.resize_(5000)) == 5000


@pytest.mark.parametrize("has_proc", [True, False])
def test_a_memory_map_arrives_as_a_map(tmp_path, monkeypatch, has_proc):
    if not has_proc:
        monkeypatch.setattr(file_maps, "_MAPS", tmp_path / "absent")
    mapped = np.memmap(tmp_path / "my data", np.int32, "w+", offset=5000, shape=(100, 50))
    views = mapped, np.asarray(mapped[10:]), torch.from_numpy(mapped[20:])
    assert arena_bytes(views) == 0
    for number, copy in enumerate(sent(views), 1):
        copy[0, 0] = number
    assert mapped[:30:10, 0].tolist() == [1, 2, 3]
    readable = sent(np.memmap(tmp_path / "my data", np.int32, "r", offset=5000))
    assert (readable[0], readable.flags.writeable) == (1, False)
    assert readable[1:].filename == tmp_path / "my data"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's maps")
@pytest.mark.filterwarnings("ignore:Validating sparse tensor invariants")  # torch 2.14 says so.
def test_other_maps_and_those_that_differ_from_their_file(tmp_path):
    torch.save(torch.zeros(5000), path := tmp_path / "data.pt")
    loaded = torch.load(path, mmap=True)
    assert arena_bytes(loaded) == 0
    loaded[0] = 1
    assert sent(loaded).sum() == 1
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raw:
        assert sent(raw)[:] == raw[:]
    gone = np.memmap(tmp_path / "gone", np.uint8, "w+", shape=5000)
    gone[:] = 2
    (tmp_path / "gone").unlink()
    with pytest.raises(MisconfigurationException, match=r"gone has no file.*torchrun"):
        sent(gone)


def test_gradients_and_their_hooks_arrive():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    handle = weight.register_hook(lambda gradient: gradient * 3)
    weight.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", own.grad + 10))
    copy, own_handle = sent((weight, handle))
    copy.sum().backward()
    assert copy.grad.tolist() == [14, 14]
    own_handle.remove()
    copy.sum().backward()
    assert copy.grad.tolist() == [25, 25]


def test_a_graph_that_stays_behind_is_refused_only_if_a_gradient_reaches_it():
    layer = nn.Linear(2, 3)
    layer.transposed = layer.weight.t()
    copy = sent(layer)
    (copy.weight.sum() + copy.transposed.detach().sum()).backward()
    with pytest.raises(MisconfigurationException, match=r"\(2, 3\) with grad_fn TBackward0"):
        copy.transposed.sum().backward()


def test_a_tensor_whose_memory_was_freed_is_refused():
    view = torch.ones(4)[1:]
    view.untyped_storage().resize_(0)
    with pytest.raises(MisconfigurationException, match="memory was freed"):
        returned(view)


def test_a_parametrization_still_caches():
    model = nn.utils.parametrizations.weight_norm(nn.LSTM(2, 2), "weight_hh_l0")
    copy = sent(model)
    torch.testing.assert_close(copy.weight_hh_l0, model.weight_hh_l0)
    with nn.utils.parametrize.cached():
        assert copy.weight_hh_l0 is copy.weight_hh_l0


def test_a_notebooks_cell_keeps_its_lines(monkeypatch):
    source, name, cell = "def divide():\n    return 1 / 0\n", "<cell 3>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (1, None, source.splitlines(True), name))
    exec(compile(source, name, "exec"), cell)
    payload = pickling.pack("It", cell["divide"])
    del linecache.cache[name]
    with pytest.raises(ZeroDivisionError) as caught:
        pickling.load(payload)[0]()
    assert "return 1 / 0" in "".join(traceback.format_exception(caught.value))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_that_only_a_type_checker_can_resolve():
    cell = {"__name__": "__main__"}
    exec("def double(x: Later) -> int: return 2 * x", cell)
    assert sent(cell["double"])(2) == 4
    cell["Later"] = float
    assert cell["double"].__annotations__ == {"x": float, "return": int}


def test_a_module_without_a_file_goes_by_value(monkeypatch):
    monkeypatch.setitem(sys.modules, "made_up", module := types.ModuleType("made_up"))
    exec("def seven(): return 7", vars(module))
    payload = pickling.pack("It", module.seven)
    monkeypatch.delitem(sys.modules, "made_up")
    assert pickling.load(payload)[0]() == 7


def test_an_extensions_class_goes_by_name():
    safe_open = pytest.importorskip("safetensors").safe_open
    assert b"_make_skeleton_class" not in pickling.pack("It", safe_open).pickled
    assert sent(safe_open) is safe_open


def test_a_refusal_names_the_variable():
    state = types.SimpleNamespace(guards={"io": threading.Lock()})

    def step():
        return state

    said = r"`state.guards\['io'\]`, which .*step uses.*lock.*torchrun"
    with pytest.raises(MisconfigurationException, match=said):
        sent(functools.partial(print, [step]))
    nested = functools.reduce(lambda inner, _: [inner], range(50_000), [])
    with pytest.raises(MisconfigurationException, match="recursion") as caught:
        sent(nested)
    assert len(str(caught.value)) < 800
