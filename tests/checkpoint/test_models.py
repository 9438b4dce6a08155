import warnings

import pytest
import torch
from torch import nn

from tests.checkpoint.helpers import assert_equal, assert_refused, both_formats, load, save
from tests.support.training import Tied, net


def compiled(model, how):
    """`torch.compile` wraps a module like this, and takes seconds to import."""
    if how == "whole":
        return nn.ModuleDict({"_orig_mod": model})
    if how == "block":
        model[0] = compiled(model[0], "whole")
    return model


@both_formats
@pytest.mark.parametrize(
    ("before", "after"), [("whole", None), (None, "whole"), ("block", "whole"), (None, "block")]
)
def test_compiling_does_not_change_what_fits(tmp_path, sharded, before, after):
    saved, model = net(nn.BatchNorm1d(8)), net(nn.BatchNorm1d(8))
    saved(torch.randn(4, 6))
    wanted = list(saved.state_dict().values())
    load(save(tmp_path / "a", sharded, model=compiled(saved, before)), model=compiled(model, after))
    assert_equal(list(model.state_dict().values()), wanted)


class Versioned(nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@both_formats
def test_a_layer_learns_its_saved_version(tmp_path, sharded):
    path = save(tmp_path / "a", sharded, model=compiled(Versioned(1, 1), "whole"))
    load(path, model=(layer := Versioned(1, 1)))
    assert layer.loaded_version == 7


def quantization_aware(*middle):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch is moving this module to another package.
        from torch.ao import quantization

        model = net(*middle)
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)


@both_formats
def test_observers_resize_their_buffers(tmp_path, sharded):
    saved, model = quantization_aware(), quantization_aware()
    saved(torch.randn(4, 6))
    load(save(tmp_path / "a", sharded, model=saved), model=model)
    assert_equal(model.state_dict(), saved.state_dict())


class Cache(nn.Module):
    def __init__(self, table=None, fixed=1, history=0):
        super().__init__()
        self.register_buffer("table", table)
        self.register_buffer("fixed", torch.zeros(fixed))
        self.weight, self.history = nn.Parameter(torch.rand(2)), torch.ones(history)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table = torch.empty_like(state[f"{prefix}table"])
        super()._load_from_state_dict(state, prefix, *rest)

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


@both_formats
@pytest.mark.parametrize("table", [None, torch.ones(2)])
def test_a_model_may_make_or_replace_a_buffer_as_it_loads(tmp_path, sharded, table):
    saved, model = Cache(torch.arange(5.0), history=3), Cache(table)
    load(save(tmp_path / "a", sharded, model=saved), model=model)
    assert_equal(dict(model.state_dict()), dict(saved.state_dict()))


@both_formats
def test_a_buffer_that_is_not_resized_is_refused_and_the_others_restored(tmp_path, sharded):
    path = save(tmp_path / "a", sharded, model=Cache(torch.arange(5.0), fixed=2))
    assert_refused(path, "size mismatch for fixed", Cache(torch.ones(2)))


@both_formats
def test_a_lazy_model_takes_its_shapes_from_the_checkpoint(tmp_path, sharded):
    saved, model = nn.Linear(3, 2), nn.LazyLinear(2)
    load(save(tmp_path / "a", sharded, model=saved), model=model)
    assert_equal(model.state_dict(), saved.state_dict())


@both_formats
def test_separate_weights_that_are_loaded_into_tied_ones_are_refused(tmp_path, sharded):
    saved = Tied()
    load(save(tmp_path / "a", sharded, model=saved), model=Tied())
    saved.blocks[1][0].weight = nn.Parameter(saved.blocks[0][0].weight + 1)
    path = save(tmp_path / "a", sharded, model=saved)
    assert_refused(path, "blocks.0.0.weight and blocks.1.0.weight are tied", Tied())
