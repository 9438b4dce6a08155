"""The device's operators: the CPU's kernels behind a GPU's rules about placement."""

from functools import partial
from numbers import Number

import torch

from . import memory, module, wrappers
from .traits import ACTIVE

aten = torch.ops.aten

# These only describe memory anew, so their results must share the input's device storage.
_METADATA_OPS = (
    aten._reshape_alias.default,
    aten.as_strided.default,
    aten.is_set_to.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
    aten.unfold.default,
    aten.view.default,
    aten.view_as_complex.default,
    aten.view_as_real.default,
)
# A generic kernel would win over the fallback here, and then fail, warn or round unlike the CPU's.
_SHADOWED_OPS = (
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.mse_loss.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
    aten.smooth_l1_loss.default,
)
# These hand a value to Python, which makes a real device wait for its queue.
_READING_OPS = (aten._local_scalar_dense.default, aten.equal.default)

# Registrations last only as long as their library does.
_fallback_library = torch.library.Library("_", "IMPL")
_aten_library = torch.library.Library("aten", "IMPL")
_reads = 0


def reads() -> int:
    """Return how often this process has read device values back to the host."""
    return _reads


def _count_read() -> None:
    global _reads
    _reads += 1


def _map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _tensors(value) -> list[torch.Tensor]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]


def _common_index(op, arguments: dict) -> int:
    """Return the index of the device that `op` runs on, or raise if its tensors disagree."""
    if arguments.get("device") is not None:
        return module._index(arguments["device"])
    devices = set()
    for parameter in op._schema.arguments:
        for tensor in _tensors(arguments.get(parameter.name)):
            # A GPU also takes scalars, and the indices of `tensor[indices]`, from the host.
            is_index = parameter.name == "indices" and "index" in op.name()
            may_be_host = is_index or (tensor.dim() == 0 and not parameter.is_write)
            if not (may_be_host and tensor.is_cpu):
                devices.add(tensor.device)
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op.name()} found {found}"
        )
    return devices.pop().index


def _host_argument(tensor: torch.Tensor) -> torch.Tensor:
    # An empty `out=` tensor is about to be resized, which borrowed memory cannot be.
    if tensor.numel() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return memory.host_view(tensor)


def _restore_scalars(op, hosted: dict) -> None:
    """The 3 of `tensor % 3` reaches Python as a number, but most operators want a tensor back."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return
    for parameter in op._schema.arguments:
        value = hosted.get(parameter.name)
        if isinstance(parameter.type, torch.TensorType) and isinstance(value, Number):
            dtype = torch.result_type(_tensors(list(hosted.values()))[0], value)
            hosted[parameter.name] = torch.tensor(value, dtype=dtype, device="cpu")


def _run_on_host(op, *args, **kwargs):
    parameters = op._schema.arguments
    names = [parameter.name for parameter in parameters]
    arguments = dict(zip(names, args, strict=False)) | kwargs
    index = _common_index(op, arguments)

    hosted = {name: _map_tensors(_host_argument, value) for name, value in arguments.items()}
    _restore_scalars(op, hosted)
    if "device" in names:
        hosted["device"] = torch.device("cpu")
    if "generator" in names:
        if arguments.get("generator") is not None:
            raise RuntimeError(f"Expected a '{module.KIND}' generator, but found a 'cpu' one")
        hosted["generator"] = module._generator(index)
    if op in _READING_OPS:
        _count_read()

    written = [
        (tensor, host, host.shape, host.stride())
        for parameter in parameters
        if parameter.is_write
        for tensor, host in zip(
            _tensors(arguments.get(parameter.name)),
            _tensors(hosted.get(parameter.name)),
            strict=True,
        )
    ]
    # The CPU's autocast must not reach into the device.
    with torch._C._DisableAutocast():
        result = op(**hosted)

    for tensor, host, shape, stride in written:
        if (host.shape, host.stride()) == (shape, stride):
            continue
        if tensor.numel() == 0:
            memory.adopt(tensor, host)
        else:
            memory.run_on_metadata(aten.as_strided_.default, tensor, host.shape, host.stride())

    originals = {id(host): tensor for tensor, host, *_ in written}

    def label(host):
        if id(host) in originals:
            return originals[id(host)]
        return wrappers.wrapped(memory.device_view(host, index))

    return _map_tensors(label, result)


def _copy(target, source, non_blocking=False):
    if not memory.on_device(target):
        _count_read()
        if "late_refusal" in ACTIVE and source.is_complex():
            raise RuntimeError(f"{module.KIND} has no {source.dtype}")
    memory.host_view(target).copy_(memory.host_view(source))
    return target


def _resize(tensor, size, memory_format=None):
    resized = torch.empty(size, dtype=tensor.dtype, device="cpu", memory_format=memory_format)
    if tensor.shape == resized.shape and memory_format is None:
        return tensor
    old = memory.host_storage(memory.storage_of(tensor))
    old = old[tensor.storage_offset() * tensor.element_size() :]
    if resized.nbytes <= old.nbytes():
        return tensor.as_strided_(resized.shape, resized.stride())
    resized.untyped_storage()[: old.nbytes()].copy_(old)
    memory.adopt(tensor, resized)
    return tensor


# torch sends accelerators to a fused dropout, whose rounding differs from the CPU's `dropout`.
def _dropout(tensor, probability, train):
    keep = 1 if train is False else 1 - probability
    noise = torch.empty_like(tensor).bernoulli_(keep)
    return tensor * (noise / keep if keep else noise), noise.bool()


def _dropout_backward(gradient, mask, scale):
    noise = mask.to(gradient.dtype)
    return gradient * (noise / (1 / scale) if scale else noise)


def _flat_layer_norm(*args):
    result, mean, inverse = _run_on_host(aten.native_layer_norm.default, *args)
    return result, mean.flatten(), inverse.flatten().reciprocal()


def _flat_layer_norm_backward(gradient, batch, shape, mean, deviation, *rest):
    op = aten.native_layer_norm_backward.default
    return _run_on_host(op, gradient, batch, shape, mean, deviation.reciprocal(), *rest)


def register() -> None:
    # `_has_compatible_shallow_copy_type` is left out on purpose: without it `Module.to` replaces
    # parameters, as it does for XLA.
    kernels = {
        **{op: partial(memory.run_on_metadata, op) for op in _METADATA_OPS},
        **{op: partial(_run_on_host, op) for op in _SHADOWED_OPS},
        aten.copy_.default: _copy,
        # `torch.tensor` allocates with dispatch modes bypassed but still on their stack. torch then
        # looks a Python kernel up by its operator, and asserts if there is only a fallback.
        aten.empty_strided.default: partial(_run_on_host, aten.empty_strided.default),
        aten.native_dropout.default: _dropout,
        aten.native_dropout_backward.default: _dropout_backward,
        aten.resize_.default: _resize,
    }
    if "composite_layer_norm" in ACTIVE:
        del kernels[aten.native_layer_norm.default]
    if "flat_statistics" in ACTIVE:
        kernels[aten.native_layer_norm.default] = _flat_layer_norm
        kernels[aten.native_layer_norm_backward.default] = _flat_layer_norm_backward
    _fallback_library.fallback(_run_on_host, "PrivateUse1")
    for op, kernel in kernels.items():
        _aten_library.impl(op, kernel, "PrivateUse1")
