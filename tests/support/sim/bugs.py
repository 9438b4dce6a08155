"""Bugs to plant in the simulated device. They last as long as the process.

``torchbay check buggy --import tests.support.sim.bugs --param bugs=NAME+NAME`` checks such a chip.
"""

import ctypes
import inspect
import math
import os
import time
import warnings
from functools import partial

import attrs
import torch
import torch.distributed as dist

from torchbay import registry
from torchbay.accelerators.sim import KIND
from torchbay.accelerators.vendor import VendorDevice
from torchbay.sim import collectives, kernels, memory, module, recurrent
from torchbay.sim.fallback import run_on_host

from . import copies

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_own_library = torch.library.Library(KIND, "FRAGMENT")
_planted = set()
_leaked = []
_copies = [copies.copy]


class _HostKernel:
    """Stands in for an operator where the device calls the CPU: `wrong(op, arguments)`."""

    def __init__(self, op, wrong):
        self._op, self._wrong = op, wrong

    def __getattr__(self, name):
        return getattr(self._op, name)

    def __call__(self, /, **arguments):
        return self._wrong(self._op, arguments)


def _replace(op, kernel, key="PrivateUse1"):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden.
        _library.impl(op, kernel, key, allow_override=True)


def kernel(op, wrong):
    return partial(_replace, op, partial(run_on_host, _HostKernel(op, wrong)))


def ignoring(op, **fixed):
    return kernel(op, lambda op, given: op(**given | fixed))


def altering(op, **changes):
    """`changes` are functions of the arguments of those names."""
    return kernel(
        op, lambda op, given: op(**given | {key: each(given[key]) for key, each in changes.items()})
    )


def together(*bugs):
    return lambda: [plant() for plant in bugs]


def patched(owner, name, wrong):
    """`wrong` takes the right function first.

    The patch is made now and lies dormant, as a launch refuses one that its workers would lack.
    """
    right, key = getattr(owner, name, None), (name, wrong.__code__.co_firstlineno)

    def function(*args, **kwargs):
        is_planted = (os.getpid(), key) in _planted
        return wrong(right, *args, **kwargs) if is_planted else right(*args, **kwargs)

    if right:
        function.__signature__ = inspect.signature(right)
        setattr(owner, name, function)
    return lambda: _planted.add((os.getpid(), key))


def copying(wrong):
    """`wrong(target, source)` gives what is copied in place of the source."""

    def plant():
        earlier = _copies[-1]  # Several such bugs may be planted.

        def copy(target, source, non_blocking=False):
            return earlier(target, wrong(target, source))

        _copies.append(copy)
        _replace(aten.copy_.default, copy)

    return plant


def _without_strides(tensor):
    dense = torch.empty(tensor.shape).stride()
    fits = tensor.numel() + tensor.storage_offset() <= tensor.untyped_storage().nbytes() // 4
    return tensor.as_strided(tensor.shape, dense) if fits else tensor


def _one_tile(op, given):
    result = op(**given)
    result[:, 32:] = 0
    return result


def _naive_softmax(op, given):
    powers = given["self"].float().exp()
    return (powers / powers.sum(given["dim"], keepdim=True)).to(given["self"].dtype)


def _naive_variance(op, given):
    values, dims = given["self"], given.get("dim")
    if values.dtype != torch.float32 or not values.numel() or given.get("keepdim"):
        return op(**given)
    count = values.numel() // op(**given).numel()
    return (values.square().mean(dims) - values.mean(dims).square()) * count / (count - 1)


def _narrow_sums(op, given):
    values = given["self"]
    if values.dtype != torch.bfloat16 or not values.numel():
        return op(**given)
    return sum(values.flatten()) / values.numel()


def _clobbering(op, given):
    result = op(**given)
    if given["self"].is_contiguous():
        given["self"].copy_(result)
    return result


def _refusing(is_refused, error):
    def wrong(op, given):
        if is_refused(given["self"]):
            raise error
        return op(**given)

    return wrong


def _stale_statistics(op, given):
    kept = {key: given[key].clone() for key in given if "running" in key and given[key] is not None}
    return op(**given | kept)


def _no_forget_gate(input_gates, hidden_gates, cell, *biases):
    return recurrent.lstm_cell(input_gates, hidden_gates, cell * 0, *biases)


def _repeating(op, given):
    draws = op(**given).view(-1)
    draws.copy_(draws[:4096].repeat(len(draws) // 4096 + 1)[: len(draws)])
    return given["self"]


def _stuck(op, given):
    return op(**given | {"generator": given["generator"].clone_state()})


def _leak(target, source):
    if source.is_cpu and source.nbytes > 2**21:
        _leaked.append(source.clone())
    return source


def _truncate(target, source):
    if (source.dtype, target.dtype) != (torch.float32, torch.bfloat16):
        return source
    return (source.cpu().view(torch.int32) & ~0xFFFF).view(torch.float32)


def _narrow(target, source):
    return source.float() if source.is_cpu and source.dtype == torch.float64 else source


def _always_sum(right, group, tensors, opts=None):
    is_max = opts is not None and opts.reduceOp == dist.ReduceOp.MAX
    return right(group, tensors, None if is_max and not tensors[0].is_cpu else opts)


def _always_root_zero(right, group, tensors, opts):
    opts.rootRank = 0
    return right(group, tensors, opts)


def _swapped_parts(right, group, output, tensor, opts=None):
    return right(group, output, tensor.cpu().roll(output.numel()), opts)


def _first_block_only(op, given):
    values = given["self"].clone()
    values[..., 1024:] = 0
    return op(**given | {"self": values})


def _aliasing_clone(tensor, memory_format=None):
    if memory_format is None:
        return tensor.detach()
    return torch.empty_like(tensor, memory_format=memory_format).copy_(tensor)


def _first_chunk_only(right, group, tensors, opts=None):
    is_cut = tensors[0].numel() > 2**20
    return right(group, [tensors[0][: 2**20]] if is_cut else tensors, opts)


def _compressed(right, group, output, tensor, *rest):
    is_float32 = tensor.dtype == torch.float32
    return right(group, output, tensor.half().float() if is_float32 else tensor, *rest)


def _in_bfloat16(*names):
    def wrong(op, given):
        rounded = {key: given[key].bfloat16().to(given[key].dtype) for key in names}
        is_float32 = given[names[0]].dtype == torch.float32
        return op(**given | rounded) if is_float32 else op(**given)

    return wrong


def _as_if_contiguous(tensor):
    return tensor.permute(0, 2, 3, 1).reshape(tensor.shape) if _is_channels_last(tensor) else tensor


def _is_channels_last(tensor):
    return tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)


def _lossy_resize(tensor, size, memory_format=None):
    grows = 0 < tensor.numel() < math.prod(size)
    kernels.resize(tensor, size, memory_format)
    return tensor.zero_() if grows else tensor


def _first_dim_only(op, given):
    dims = given.get("dim") or []
    right = op(**given)
    if len(dims) < 2 or not right.numel():
        return right
    part = given["self"].narrow(dims[-1], 0, 1)
    return op(**given | {"self": part})


def _on_first_card(op, *args):
    return run_on_host(op, *args).to(f"{KIND}:0")


def _copying_diagonal(tensor, *args):
    return memory.device_view(memory.host_view(tensor).diagonal(*args).clone(), tensor.device.index)


def _without_host_scalars(tensor, other):
    other = torch.zeros_like(other) if other.is_cpu else other
    return run_on_host(aten.maximum.default, tensor, other)


def _dense_out(op, given):
    if given["out"].is_contiguous():
        return op(**given)
    return given["out"]


def _ruining(op, given):
    def fail(target, source):
        raise RuntimeError("misaligned address")

    copying(fail)()
    fail(None, None)


def _queued_fault(op, given):
    def fail(*args):
        module.synchronize = right
        raise RuntimeError("a launch had no blocks")

    if not given["self"].numel() and module.synchronize.__name__ != "fail":
        right, module.synchronize = module.synchronize, fail
    return op(**given)


def _fused_attention(is_wrong):
    """One kernel that the CPU lacks. Like CUDA's, it needs addresses that are multiples of 16."""

    def attention(*args, **kwargs):
        if any(each.storage_offset() * each.itemsize % 16 for each in args[:3]):
            raise RuntimeError("misaligned address")
        return torch.ops.sim.fused(op.decompose(*args, **kwargs))

    op = aten.scaled_dot_product_attention.default

    def plant():
        _own_library.define("fused(Tensor result) -> Tensor")
        _own_library.impl("fused", lambda result: result * (2 if is_wrong else 1), "PrivateUse1")
        torch.library.register_autograd("sim::fused", lambda _, grad: grad, lib=_own_library)
        _replace(op, attention, "AutogradPrivateUse1")

    return plant


def _no_bfloat16_unscale(op, given):
    if given["self"][0].dtype == torch.bfloat16:
        raise NotImplementedError("not implemented for 'BFloat16'")
    return op(**given)


_Group = collectives.ProcessGroup

BUGS = {
    # Arguments
    "add ignores alpha": ignoring(aten.add_.Tensor, alpha=1),
    "addmm ignores beta": ignoring(aten.addmm.default, beta=1),
    "layer norm ignores eps": ignoring(aten.native_layer_norm.default, eps=1e-3),
    "gelu is always tanh": ignoring(aten.gelu.default, approximate="tanh"),
    "pooling counts padding": ignoring(aten.avg_pool2d.default, count_include_pad=True),
    "nll ignores ignore_index": ignoring(aten.nll_loss_forward.default, ignore_index=-100),
    "addcdiv ignores value": ignoring(aten.addcdiv_.default, value=1),
    "scale never backs off": ignoring(aten._amp_update_scale_.default, scale_backoff_factor=1),
    "pooling ignores its divisor": ignoring(aten.avg_pool2d.default, divisor_override=None),
    "scales are ignored": ignoring(aten.upsample_bilinear2d.default, scales_h=None, scales_w=None),
    "amin reduces one dimension": kernel(aten.amin.default, _first_dim_only),
    "exp is off": kernel(aten.exp.default, lambda op, given: op(**given) * 1.1),
    # Places and shared memory
    "host scalars are zero": partial(_replace, aten.maximum.default, _without_host_scalars),
    "log1p stays on the host": partial(_replace, aten.log1p.default, lambda x: x.cpu().log1p()),
    "expm1 goes to card 0": partial(
        _replace, aten.expm1.default, partial(_on_first_card, aten.expm1.default)
    ),
    "diagonal copies": partial(_replace, aten.diagonal.default, _copying_diagonal),
    "resize loses values": partial(_replace, aten.resize_.default, _lossy_resize),
    "a strided out is not written": kernel(aten.tanh.out, _dense_out),
    "conjugation is dropped": copying(
        lambda _, source: source.conj() if source.is_conj() else source
    ),
    # Attention
    "a masked row is NaN": kernel(
        aten._safe_softmax.default, lambda op, given: given["self"].softmax(given["dim"])
    ),
    "fused attention is wrong": _fused_attention(is_wrong=True),
    # Gradients
    "channels_last is misread": altering(
        aten.native_batch_norm_backward.default, input=_as_if_contiguous
    ),
    "padding gets a gradient": ignoring(aten.embedding_dense_backward.default, padding_idx=-1),
    "silu's gradient is off": altering(aten.silu_backward.default, grad_output=lambda g: g * 1.002),
    "conv gradient is flipped": altering(
        aten.convolution_backward.default, weight=lambda w: w.flip(-1)
    ),
    # Layouts, sizes, values and types
    "sigmoid ignores strides": altering(aten.sigmoid.default, self=_without_strides),
    "sqrt ignores offsets": altering(
        aten.sqrt.default, self=lambda x: x.as_strided(x.shape, x.stride(), 0)
    ),
    "erf refuses broadcasts": kernel(
        aten.erf.default, _refusing(lambda x: 0 in x.stride(), RuntimeError("stride 0"))
    ),
    "cumsum refuses empty": kernel(
        aten.cumsum.default, _refusing(lambda x: not x.numel(), RuntimeError("no blocks"))
    ),
    "mm has one tile": kernel(aten.mm.default, _one_tile),
    "argmax reads one block": kernel(aten.argmax.default, _first_block_only),
    "clone gives a view": partial(_replace, aten.clone.default, _aliasing_clone),
    "softmax overflows": kernel(aten._softmax.default, _naive_softmax),
    "variance cancels": kernel(aten.var.correction, _naive_variance),
    "mean adds in bf16": kernel(aten.mean.default, _narrow_sums),
    "relu drops NaN": altering(aten.relu.default, self=lambda x: x.masked_fill(x.isnan(), 0)),
    "scatter_add overwrites": kernel(
        aten.scatter_add.default, lambda op, a: a["self"].scatter(a["dim"], a["index"], a["src"])
    ),
    "mish overwrites its input": kernel(aten.mish.default, _clobbering),
    "batch norm keeps no statistics": kernel(aten.native_batch_norm.default, _stale_statistics),
    "topk is missing in float16": kernel(
        aten.topk.default,
        _refusing(lambda x: x.dtype == torch.float16, NotImplementedError("half")),
    ),
    "lstm forgets": partial(
        _replace, "_thnn_fused_lstm_cell", _no_forget_gate, "AutogradPrivateUse1"
    ),
    # Random operators
    "normal ignores std": ignoring(aten.normal_.default, std=1),
    "exponential repeats": kernel(aten.exponential_.default, _repeating),
    "dropout does not scale": partial(
        _replace, aten.native_dropout_backward.default, lambda g, mask, scale: g * mask
    ),
    # The runtime
    "copies ignore strides": copying(lambda target, source: _without_strides(source)),
    "float64 is narrowed": copying(_narrow),
    "casts truncate": copying(_truncate),
    "copies leak": copying(_leak),
    "rand is stuck": kernel(aten.uniform_.default, _stuck),
    "state is not restored": patched(module, "set_rng_state", lambda *args: None),
    "draws come from the host": kernel(
        aten.uniform_.default, lambda op, given: op(**given | {"generator": None})
    ),
    "an empty sin fails later": kernel(aten.sin.default, _queued_fault),
    "set_device does nothing": patched(module, "set_device", lambda *args: None),
    "ranks share a card": lambda: None,  # `Buggy` does this itself.
    # Collectives
    "only one chunk is reduced": patched(_Group, "allreduce", _first_chunk_only),
    "float32 is sent as half": patched(_Group, "reduce_scatter_single", _compressed),
    "max is a sum": patched(_Group, "allreduce", _always_sum),
    "root is always 0": patched(_Group, "broadcast", _always_root_zero),
    "parts are swapped": patched(_Group, "reduce_scatter_single", _swapped_parts),
    "scatter crashes": patched(_Group, "scatter", lambda *args: ctypes.string_at(0)),
    # The end of the process
    "tanh crashes": kernel(aten.tanh.default, lambda *args: ctypes.string_at(0)),
    "sum exits": kernel(aten.sum.dim_IntList, lambda *args: os._exit(3)),
    "cos hangs": kernel(aten.cos.default, lambda *args: time.sleep(3600)),
    "erf ruins the device": kernel(aten.erf.default, _ruining),
    # No bug: what a healthy GPU does
    "attention is fused": _fused_attention(is_wrong=False),
    "no bfloat16 unscale": kernel(
        aten._amp_foreach_non_finite_check_and_unscale_.default, _no_bfloat16_unscale
    ),
    # No bug: what a TPU does by default
    "products in bf16": together(
        kernel(aten.mm.default, _in_bfloat16("self", "mat2")),
        kernel(aten.bmm.default, _in_bfloat16("self", "mat2")),
        kernel(aten.addmm.default, _in_bfloat16("mat1", "mat2")),
        kernel(aten.convolution.default, _in_bfloat16("input", "weight")),
    ),
}


def plant(*names):
    # By process, because workers are given their caller's module-level values.
    for name in names:
        if (os.getpid(), name) not in _planted:
            BUGS[name]()
            _planted.add((os.getpid(), name))


@registry.register("buggy")
@attrs.frozen
class Buggy(VendorDevice):
    kind: str = KIND
    bugs: str = ""
    strategies: str = "single+ddp"

    def auto_device_count(self):  # Not the module's, which a trait removes.
        return 2

    def is_available(self):
        return True

    def supported_strategies(self):
        return self.strategies.split("+")

    def get_parallel_devices(self, devices):
        cards = super().get_parallel_devices(devices)
        return cards[:1] * len(cards) if "ranks share a card" in self.bugs else cards

    def setup_environment(self, root_device):
        plant(*filter(None, self.bugs.split("+")))
        module.set_device(root_device)
