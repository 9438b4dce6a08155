"""Starting a backward pass, without the Python that torch spends on arguments we never pass."""

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.overrides import has_torch_function_unary


def backpropagate(loss: Tensor) -> None:
    """``loss.backward()``, which torch still does for anything but a plain, real scalar."""
    if (
        not torch.compiler.is_dynamo_compiling()
        and type(loss) is Tensor
        and not loss.ndim
        and loss.is_floating_point()
        and not has_torch_function_unary(loss)
        and not torch._C._are_functorch_transforms_active()  # noqa: SLF001
        # A vendor's package or a profiler may have replaced either function.
        and getattr(Tensor.backward, "__globals__", None) is _TENSOR_MODULE
        and getattr(torch.autograd.backward, "__globals__", None) is _AUTOGRAD_MODULE
    ):
        run_autograd(loss, torch.ones_like(loss))
    else:
        loss.backward()  # type: ignore[no-untyped-call]  # torch leaves it unannotated


def run_autograd(output: Tensor, gradient: Tensor) -> None:
    """Accumulate into the leaves' gradients, and free the graph."""
    _engine_run_backward(
        (output,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


_TENSOR_MODULE, _AUTOGRAD_MODULE = vars(torch._tensor), vars(torch.autograd)  # noqa: SLF001
