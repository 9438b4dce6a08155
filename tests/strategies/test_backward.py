"""`backpropagate` does what ``loss.backward()`` does, and fails as it fails."""

import functools

import pytest
import torch
from torch.overrides import TorchFunctionMode

from torchbay.strategies.backward import backpropagate


class Listening(torch.Tensor):
    heard = ()

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.heard += (func.__name__,)
        return super().__torch_function__(func, types, args, kwargs)


def outcome(backward, make_loss):
    leaf = torch.tensor([1.0, 2.0], requires_grad=True)
    try:
        backward(make_loss(leaf))
    except RuntimeError as error:
        return str(error)
    return leaf.grad.tolist()


def used_up(leaf):
    loss = leaf.square().sum()
    loss.backward()
    return loss


@pytest.mark.parametrize(
    "make_loss",
    [
        lambda leaf: leaf.square().sum(),
        lambda leaf: leaf.bfloat16().prod(),
        lambda leaf: leaf[:1] * 3,
        lambda leaf: leaf * 3,
        lambda leaf: leaf.sum() * 1j,
        lambda leaf: leaf.sum().detach(),
        lambda leaf: leaf.sum().long(),
        used_up,
    ],
)
def test_gradients_and_errors_are_those_of_torch(make_loss):
    assert outcome(backpropagate, make_loss) == outcome(torch.Tensor.backward, make_loss)


def test_it_is_refused_inside_a_function_transform():
    with pytest.raises(RuntimeError, match="inside a functorch transform"):
        torch.func.grad(lambda x: backpropagate(x.sum()))(torch.ones(2))


def test_subclasses_and_modes_hear_of_the_pass():
    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            heard.append(func.__name__)
            return func(*args, **kwargs or {})

    heard, leaf = [], torch.ones((), requires_grad=True)
    backpropagate(leaf.as_subclass(Listening))
    with Mode():
        backpropagate(leaf * 2)
    assert "backward" in Listening.heard
    assert "backward" in heard
    assert leaf.grad == 3


@pytest.mark.parametrize("owner", [torch.Tensor, torch.autograd])
def test_a_replaced_backward_function_is_called(owner, monkeypatch):
    calls, original = [], owner.backward

    @functools.wraps(original)
    def replacement(*args, **kwargs):
        calls.append(args)
        original(*args, **kwargs)

    monkeypatch.setattr(owner, "backward", replacement)
    assert outcome(backpropagate, torch.sum) == [1, 1]
    assert len(calls) == 1
