"""One call of the operator table, with inputs of one type and variant."""

import contextlib
import functools
import importlib.resources
import math
import re
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CodeType

import attrs
import torch
from torch import Tensor

from torchbay.distributed.trees import tensors
from torchbay.testing.comparison import ComparingMode
from torchbay.testing.comparison.differences import Conversion, Reference, Results
from torchbay.testing.comparison.dispatch import is_on

LAYOUTS = ("strided", "offset", "broadcast", "channels_last", "mixed")
VARIANTS = ("plain", "large", "single", "second_device", *LAYOUTS, "empty", "extreme")
_SIZES = {"B": 5, "b": 2, "N": 7, "K": 9, "C": 4, "H": 7}
_OTHER_SIZES = {
    # Past tiles of 32, 64, 128 and 256, and a multiple of none.
    "large": {"B": 67, "N": 130, "K": 259, "C": 34, "H": 35},
    "single": {"B": 1, "b": 1},
    "empty": {"B": 0, "b": 0},
    "timed": {"B": 512, "b": 4, "N": 512, "K": 512, "C": 64, "H": 128},
}
_MAKERS = ("x", "c", "p", "u", "s", "i", "m", "perm", "h")
_TIMED_CALLS = 4
_HOST = torch.device("cpu")


@functools.cache
def operator_table() -> dict[str, list[str]]:
    """The calls of each check."""
    table: dict[str, list[str]] = {}
    text = importlib.resources.files(__package__).joinpath("operators.txt").read_text("utf-8")
    for line in text.splitlines():
        if line and not line.startswith("#"):
            name, calls = line.split(maxsplit=1)
            table.setdefault(name, []).extend(calls.split(" ;; "))
    return table


@attrs.frozen
class _Input:
    values: Tensor
    requires_grad: bool = False
    is_on_host: bool = False
    is_gradient: bool = False


@attrs.frozen(slots=False)
class Sample:
    """Its inputs are the same on every run."""

    call: str
    dtype: torch.dtype = torch.float32
    variant: str = "plain"

    def explain(self, device: torch.device | str, tolerance: float = 1e-4) -> str:
        """What goes wrong on `device`. The lines that reproduce a failure call this."""
        mode = ComparingMode(tolerance)
        found = self.run(torch.device(device), mode)
        details = [each.detail for each in mode.comparison.mismatches]
        return "\n".join(details) or self.difference(found, tolerance) or "It matches the CPU."

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(self._run_on_host, self.dtype, is_pointwise=False)

    @property
    def is_valid(self) -> bool:
        """Not every call takes every variant: there is no maximum of nothing, for one."""
        writes_to_expanded = self.variant == "broadcast" and re.search(r"_\(|assign", self.call)
        has_no_batch = self.variant in ("single", "empty") and not re.search(r"\b[Bb]\b", self.call)
        return not (writes_to_expanded or has_no_batch) and self.reference.exact is not None

    @property
    def is_edge(self) -> bool:
        """Whether its inputs are empty, extreme or oddly strided."""
        has_specials = re.search(r"\bs\(\)", self.call)
        return self.variant in (*LAYOUTS, "empty", "extreme") or bool(has_specials)

    def run(
        self,
        device: torch.device,
        mode: contextlib.AbstractContextManager[object] | None = None,
        conversion: Conversion = lambda tensor: tensor,
    ) -> Results:
        """The results and then the gradients, on the host. Only the call runs under `mode`."""
        tensors = self._tensors(device, conversion)
        remaining = iter(tensors)
        dtype = conversion(torch.empty(0, dtype=self.dtype)).dtype
        with mode or contextlib.nullcontext(), _quietly():
            results = self._call(remaining, device, dtype)
            gradients: Sequence[Tensor | None] = ()
            if ends := [each for each in results if each.requires_grad]:
                leaves = [each for each in tensors if each.requires_grad]
                gradients = torch.autograd.grad(ends, leaves, list(remaining), allow_unused=True)
        for each in results:
            if not is_on(each, device):
                raise RuntimeError(f"a result is on {each.device}, not on {device}")
        return [None if each is None else each.detach().cpu() for each in (*results, *gradients)]

    def seconds(self, device: torch.device, wait: Callable[[torch.device], None]) -> float:
        """The shortest of a few forward calls. The first may compile."""
        tensors, best = self._tensors(device, lambda tensor: tensor), math.inf
        for _ in range(_TIMED_CALLS):
            wait(device)
            start = time.perf_counter()
            with _quietly():
                results = self._call(iter(tensors), device, self.dtype)
            wait(device)
            best = min(best, time.perf_counter() - start)
            del results  # Not before, or a lazy device would have nothing to compute.
        return best

    def difference(self, found: Results, tolerance: float) -> str | None:
        """How the outcome of the whole call differs from the CPU's, if it does."""
        expected = self.reference.results or ()
        if len(found) != len(expected):
            return f"it has {len(found)} results and gradients, where the CPU has {len(expected)}"
        for index, (tensor, wanted) in enumerate(zip(found, expected, strict=True)):
            name = f"item {index} of its results and gradients"
            if tensor is None and wanted is not None:
                return f"{name} is missing"
            if tensor is not None and (gap := self.reference.difference(index, tensor, tolerance)):
                return f"{name} {gap.detail}"
        return None

    def _run_on_host(self, conversion: Conversion) -> Results:
        return self.run(_HOST, None, conversion)

    @functools.cached_property
    def _inputs(self) -> list[_Input]:
        """Those that the call asks for, and then a gradient for each result that takes one."""
        # Enough to overflow an exponential, but not a square.
        most = 30 if self.dtype == torch.float16 else 1e4
        # A fused attention saves one logsumexp for each row, which huge scores make inexact.
        most = 12 if self._is_attention else most
        # A backward pass would test autograd's thread for the second device, and not a kernel.
        has_gradients = self.variant not in ("second_device", "timed")
        maker = _Maker(self.dtype, most if self.variant == "extreme" else None, has_gradients)
        names = {name: getattr(maker, name) for name in _MAKERS}
        with _quietly():
            results = self._evaluate({**names, "D": _HOST, "T": self.dtype})
        for each in results:
            if each.requires_grad:
                maker.gradient(each)
        return maker.inputs

    @property
    def _is_attention(self) -> bool:
        return "scaled_dot_product_attention" in self.call

    def _tensors(self, device: torch.device, conversion: Conversion) -> list[Tensor]:
        made = []
        for index, each in enumerate(self._inputs):
            layout = self.variant
            if layout == "mixed":
                layout = "plain" if index % 2 or each.is_gradient else "channels_last"
            tensor = self._lay_out(
                conversion(each.values), layout, _HOST if each.is_on_host else device
            )
            made.append(tensor.requires_grad_(each.requires_grad))
        return made

    def _call(
        self, inputs: Iterator[Tensor], device: torch.device, dtype: torch.dtype
    ) -> list[Tensor]:
        names = dict.fromkeys(_MAKERS, lambda *args, **kwargs: next(inputs))
        return self._evaluate({**names, "D": device, "T": dtype})

    def _evaluate(self, names: dict[str, object]) -> list[Tensor]:
        sizes = _SIZES | _OTHER_SIZES.get(self.variant, {})
        return tensors(eval(_compiled(self.call), {**_HELPERS, **sizes, **names}))

    def _lay_out(self, values: Tensor, layout: str, device: torch.device) -> Tensor:
        """Views are taken on the device, because a copy to it would not keep their layout."""
        view: Callable[[Tensor], Tensor]
        if layout == "strided" and values.dim():
            order = list(reversed(range(values.dim())))
            base = torch.stack([values.permute(order), torch.ones_like(values).permute(order)], -1)
            base, view = base.contiguous(), lambda base: base[..., 0].permute(order)
        elif layout == "channels_last" and values.dim() > 1:
            channels = 1 if values.dim() > 2 else 0  # A matrix is transposed.
            base = values.movedim(channels, -1).clone(memory_format=torch.contiguous_format)
            view = lambda base: base.movedim(-1, channels)  # noqa: E731 - one of several cases
        elif layout == "offset":
            # CUDA's fused attention needs addresses that are multiples of 16 bytes.
            offset = 16 if self._is_attention else 3
            base = torch.cat([values.new_ones(offset), values.flatten()])
            view = lambda base: base[offset:].view(values.shape)  # noqa: E731 - as above
        elif layout == "broadcast" and values.dim() > 1 and values.is_floating_point():
            base, view = values[:1].clone(), lambda base: base.expand(values.shape)
        else:
            return values.clone().to(device)
        return view(base.to(device)).detach()


class _Maker:
    """The functions with which a call asks for its inputs. operators.txt describes them."""

    def __init__(
        self, dtype: torch.dtype, largest_scale: float | None, has_gradients: bool
    ) -> None:
        self.inputs: list[_Input] = []
        self._dtype, self._largest_scale, self._has_gradients = dtype, largest_scale, has_gradients
        self._generator = torch.Generator().manual_seed(0)

    def x(self, *shape: int, mean: float = 0) -> Tensor:
        return self._keep(self._normal(shape, 0) + mean, requires_grad=True)

    def c(self, *shape: int) -> Tensor:
        return self._keep(self._normal(shape, 0))

    def p(self, *shape: int) -> Tensor:
        return self._keep(self._normal(shape, 1e-3).abs() + 0.01, requires_grad=True)

    def u(self, *shape: int) -> Tensor:
        values = torch.rand(shape, generator=self._generator) * 0.9 + 0.05
        return self._keep(values, requires_grad=True)

    def s(self) -> Tensor:
        return self._keep(torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, 0.5]))

    def i(self, high: int, *shape: int) -> Tensor:
        return self._keep(torch.randint(high, shape, generator=self._generator))

    def m(self, *shape: int) -> Tensor:
        return self._keep(torch.rand(shape, generator=self._generator) < 0.5)

    def perm(self, length: int) -> Tensor:
        return self._keep(torch.randperm(length, generator=self._generator))

    def h(self, *shape: int) -> Tensor:
        return self._keep(torch.randn(shape, generator=self._generator), is_on_host=True)

    def gradient(self, result: Tensor) -> None:
        values = torch.randn(result.shape, generator=self._generator)
        self.inputs.append(_Input(values.to(result.dtype), is_gradient=True))

    def _normal(self, shape: Sequence[int], least: float) -> Tensor:
        values = torch.randn(shape, generator=self._generator)
        if (most := self._largest_scale) is None:
            return values
        scales = torch.tensor([least, 1e-4, 1, min(most, 20), min(most, 200), most])
        return values * scales[torch.randint(len(scales), shape, generator=self._generator)]

    def _keep(
        self, values: Tensor, *, requires_grad: bool = False, is_on_host: bool = False
    ) -> Tensor:
        requires_grad &= self._has_gradients
        values = values.to(self._dtype) if values.is_floating_point() else values
        self.inputs.append(_Input(values, requires_grad, is_on_host))
        return values.clone().requires_grad_(requires_grad)


@functools.cache
def _compiled(call: str) -> CodeType:
    return compile(call, "<operator table>", "eval")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch warns of some of these inputs, such as an empty one for a variance."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _step(
    factory: Callable[..., torch.optim.Optimizer], weight: Tensor, grad: Tensor, **options: object
) -> Tensor:
    optimizer = factory([weight], lr=0.1, **options)
    for _ in range(2):
        weight.grad = grad.clone()
        optimizer.step()
    return weight


def _unscale(*gradients: Tensor) -> list[Tensor]:
    found_inf = gradients[0].new_zeros((), dtype=torch.float32)
    torch._amp_foreach_non_finite_check_and_unscale_(list(gradients), found_inf, found_inf + 0.25)
    return [found_inf, *gradients]


def _update_scale(device: torch.device, found_inf: float, streak: int) -> list[Tensor]:
    scale, found = (torch.tensor(each, dtype=torch.float32).to(device) for each in (8, found_inf))
    tracker = torch.tensor(streak, dtype=torch.int32).to(device)
    return [torch._amp_update_scale_(scale, tracker, found, 2.0, 0.5, 2), tracker]


def _into(function: Callable[..., Tensor], *args: object, **options: object) -> Tensor:
    """The tensor into every other element of which the function has written, through ``out=``."""
    like = function(*args, **options)
    whole = like.new_ones((*like.shape, 2))
    function(*args, **options, out=whole[..., 1])
    return whole


def _assign(target: Tensor, key: tuple[int | slice | Tensor, ...], value: Tensor | float) -> Tensor:
    target[key] = value
    return target


_HELPERS = {
    "into": _into,
    "assign": _assign,
    "ALL": slice(None),
    "own": functools.partial(torch.clone, memory_format=torch.contiguous_format),
    "torch": torch,
    "F": torch.nn.functional,
    "inf": math.inf,
    "step": _step,
    "unscale": _unscale,
    "update_scale": _update_scale,
}
