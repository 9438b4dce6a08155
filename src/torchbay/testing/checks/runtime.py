"""Checks of what a device does besides computing: copies, random state and memory."""

import functools
import gc
import math
from collections.abc import Callable

import psutil
import torch
from torch import Tensor, nn

from torchbay.accelerators.device_modules import for_device
from torchbay.core.messages import describe_error
from torchbay.engine.engine import Engine
from torchbay.engine.worker import Worker
from torchbay.selection.backend import Backend
from torchbay.selection.device import Device
from torchbay.testing.checks.outcomes import CheckFailedError, NotApplicableError, expect
from torchbay.testing.checks.subject import Subject
from torchbay.testing.comparison.differences import type_name
from torchbay.testing.comparison.dispatch import is_on

_NEEDED_TYPES = (torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool)
_OTHER_TYPES = (torch.bfloat16, torch.float16, torch.float64, torch.int16, torch.int8)
_COMPLEX_TYPES = (torch.complex64, torch.complex128)
_MEBIBYTE = 2**20
_ROUNDS, _ROUND_BYTES = 32, 4 * _MEBIBYTE


def placement(subject: Subject) -> str:
    def job(worker: Worker) -> str:
        words = torch.arange(22)
        (moved,) = next(iter(worker.prepare_loader([(words,)], shard=False)))
        for tensor in (moved, *worker.prepare(nn.Linear(2, 2)).parameters()):
            is_there = is_on(tensor, worker.device)
            expect(is_there, f"a tensor sent to {worker.device} is on {tensor.device}")
        expect(torch.equal(moved.cpu(), words), "a copy to the device and back changed a batch")
        return f"the model and the batches are on {worker.device}"

    return subject.run(job)


def strided_copies(subject: Subject) -> str:
    """Every comparison reads the device through these."""
    views: dict[str, Callable[[Tensor], Tensor]] = {
        "whole": lambda tensor: tensor,
        "transposed": lambda tensor: tensor.t(),
        "offset": lambda tensor: tensor[3:],
        "sliced": lambda tensor: tensor[1::2, 2::3],
        "expanded": lambda tensor: tensor[:1].expand(3, -1),
        "empty": lambda tensor: tensor[:0],
    }

    def job(worker: Worker) -> None:
        host = torch.arange(67 * 130, dtype=torch.float32).view(67, 130)
        there = host.to(worker.device, copy=True)
        for name, view in views.items():
            what = f"a copy of a{'n' * (name[0] in 'aeiou')} {name} float32 tensor"
            _expect_same(view(there).cpu(), view(host), f"{what} from the device")
            _expect_same(view(host).to(worker.device).cpu(), view(host), f"{what} to the device")
        before, back = host.clone(), there.to("cpu", copy=True)
        host.zero_()
        back.zero_()
        _expect_same(there.cpu(), before, "after a change to its source on the host, a copy")

    subject.run(job)
    return f"exact for {', '.join(views)} tensors"


def copies(subject: Subject) -> str:
    """A device may refuse a type that training does not need, but may not silently narrow it."""
    needed = {*_NEEDED_TYPES, *subject.dtypes()}

    def job(worker: Worker) -> str:
        absent = []
        for dtype in (*_NEEDED_TYPES, *_OTHER_TYPES, *_COMPLEX_TYPES):
            values = _limits(dtype)
            try:
                # A lazy device refuses a type only when it is read.
                back = values.to(worker.device, copy=True).cpu()
            except (TypeError, RuntimeError) as error:
                said = f"it refuses {type_name(dtype)} ({describe_error(error)})"
                expect(dtype not in needed, said)
                absent.append(type_name(dtype))
                continue
            _expect_same(back, values, f"a {type_name(dtype)} copy to the device and back")
        return "exact at each type's limits" + (f"; it refuses {', '.join(absent)}" * bool(absent))

    return subject.run(job)


def conjugates(subject: Subject) -> str:
    """torch keeps a conjugation, or the negation in its imaginary part, as a flag of a view."""

    def job(worker: Worker) -> None:
        host = torch.tensor([1 + 2j, -3 - 4j])
        try:
            there = host.to(worker.device, copy=True)
            there.cpu()
        except (TypeError, RuntimeError) as error:
            raise NotApplicableError("it refuses complex64") from error
        copies = {
            "x.conj().cpu()": there.conj().cpu(),
            "x.conj().to(device)": host.conj().to(worker.device, copy=True).cpu(),
            "x.conj().resolve_conj()": there.conj().resolve_conj().cpu(),
        }
        for call, found in copies.items():
            _expect_same(found.resolve_conj(), host.conj().resolve_conj(), call)
        negated = host.conj().imag.to(worker.device, copy=True).cpu()
        _expect_same(negated.resolve_neg(), -host.imag, "x.conj().imag.to(device)")

    subject.run(job)
    return "copies keep a conjugation"


def casts(subject: Subject) -> str:
    halves = [each for each in subject.dtypes() if each != torch.float32]

    def job(worker: Worker) -> None:
        def cast(values: Tensor, dtype: torch.dtype) -> None:
            what = f"a cast from {type_name(values.dtype)} to {type_name(dtype)}"
            _expect_same(values.to(worker.device).to(dtype).cpu(), values.to(dtype), what)

        quarters = torch.arange(-12, 13, dtype=torch.float32) / 4
        for dtype in (torch.int64, torch.int32, torch.bool):
            cast(quarters, dtype)
            cast(quarters.to(dtype), torch.float32)
        cast(torch.tensor([0, 256, -1, 2**31 - 1]), torch.int32)
        cast(torch.tensor([0, 256, -1, 2**40]), torch.bool)
        for dtype in halves:
            # Between two neighbours of the narrow type, with ties, which go to the even one.
            between = 1 + (quarters + 3) * torch.finfo(dtype).eps
            values = torch.cat([between, -between, torch.tensor([1e5, math.inf, math.nan])])
            cast(values, dtype)
            cast(values.to(dtype), torch.float32)

    subject.run(job)
    return "casts round as on the CPU"


def random_sequence(subject: Subject) -> str:
    def draws(seed: int) -> list[Tensor]:
        engine = Engine(accelerator=subject.backend().accelerator, devices=1, seed=seed)
        with subject.tracking():
            return engine.spawn(lambda worker: [_draw(worker) for _ in range(3)])[0]

    first, again, other = draws(1), draws(1), draws(2)
    values = torch.cat(first)
    expect(len(set(values.tolist())) > 0.9 * len(values), "torch.rand repeats its earlier numbers")
    expect(all(map(torch.equal, first, again)), "two runs with one seed drew different numbers")
    expect(not torch.equal(first[0], other[0]), "two runs with different seeds drew equal numbers")
    return "each draw gives new numbers, and the seed determines them"


def random_state(subject: Subject) -> str:
    backend = subject.backend()

    def job(worker: Worker) -> str:
        earlier = _draw(worker)
        with worker.fork_random():
            first = _draw(worker)
            _draw(worker)
        again = _draw(worker)
        is_restored = torch.equal(first, again)
        if (rewinder := state_keeper(backend, worker.device)) is None:
            if not is_restored:
                raise NotApplicableError(
                    "it can be neither seeded nor saved, so a resumed run draws other numbers than "
                    "an uninterrupted one"
                )
            if Device(backend.hooks, worker.device).is_saved_by_seed:
                raise NotApplicableError(
                    "it has no get_rng_state and set_rng_state, so torchbay seeds it at each batch "
                    "to make a resumed run exact"
                )
            return "it has no state of its own, and restoring the host's repeats the draws"
        is_reset = torch.equal(again, earlier) and not is_restored
        how = "started again from the seed" if is_reset else "were not repeated"
        expect(is_restored, f"after the random state was restored, the draws {how}")
        rewind, first = rewinder(), _draw(worker)
        rewind()
        expect(
            torch.equal(first, _draw(worker)),
            "its own set_rng_state restores nothing: the device draws from the CPU's generator",
        )
        return "restoring the random state repeats the draws"

    return subject.run(job, backend=backend)


def state_keeper(
    backend: Backend, device: torch.device
) -> Callable[[], Callable[[], object]] | None:
    """What takes the device's own random state, and returns a function that puts it back."""
    getter, setter = backend.hooks.get_rng_state, backend.hooks.set_rng_state
    if getter and setter:
        return lambda: functools.partial(setter, getter(device), device)
    if device.type == "cpu":
        return lambda: functools.partial(torch.set_rng_state, torch.get_rng_state())
    get, put = for_device(device, "get_rng_state"), for_device(device, "set_rng_state")
    if get and put:
        return lambda: functools.partial(put, get())
    return None


def memory(subject: Subject) -> str:
    def job(worker: Worker) -> str:
        # Without figures from the backend, a leak can only be seen if it is in the host's memory.
        has_stats = "allocated_bytes" in worker.device_stats()
        whose = "the device's memory" if has_stats else "the process's memory"

        def used_after_rounds() -> float:
            for _ in range(_ROUNDS):
                (host.to(worker.device, copy=True) + 1).cpu()
            gc.collect()
            rss = psutil.Process().memory_info().rss
            return worker.device_stats()["allocated_bytes"] if has_stats else rss

        host = torch.ones(_ROUND_BYTES // 4, dtype=torch.float32)
        # The lesser of two, because an allocator may take a while to fill its cache.
        first, second, third = (used_after_rounds() for _ in range(3))
        growth = min(second - first, third - second)
        expect(
            growth < _ROUNDS * _ROUND_BYTES / 4,
            f"{whose} grew by {growth / _MEBIBYTE:.0f} MiB over {_ROUNDS} rounds, each of which "
            f"made and dropped tensors of {_ROUND_BYTES // _MEBIBYTE} MiB",
        )
        return f"{whose} does not grow"

    return subject.run(job)


def _draw(worker: Worker) -> Tensor:
    return torch.rand(64, dtype=torch.float32, device=worker.device).cpu()


def _limits(dtype: torch.dtype) -> Tensor:
    if dtype == torch.bool:
        return torch.tensor([True, False])
    if dtype.is_complex:
        parts = _limits(dtype.to_real())
        return torch.complex(parts, parts.flip(0))
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return torch.tensor([low, low + 1, 0, 1, high - 1, high], dtype=dtype)
    info = torch.finfo(dtype)
    values = [info.min, info.max, info.tiny, info.tiny * info.eps, 1 + info.eps, 0.0, -0.0]
    return torch.tensor([*values, math.inf, -math.inf, math.nan], dtype=dtype)


def _expect_same(found: Tensor, wanted: Tensor, what: str) -> None:
    expect(found.dtype == wanted.dtype, f"{what} is {type_name(found.dtype)}")
    expect(found.shape == wanted.shape, f"{what} has the shape {tuple(found.shape)}")
    if wanted.is_complex():
        found, wanted = torch.view_as_real(found), torch.view_as_real(wanted)
    # NaN equals nothing, and the two zeros equal each other.
    is_same = (found == wanted) & (found.signbit() == wanted.signbit())
    if len(places := (~is_same & ~(found.isnan() & wanted.isnan())).nonzero()):
        place = tuple(places[0].tolist())
        raise CheckFailedError(
            f"{what} has {found[place].item()} in place of {wanted[place].item()}; "
            f"{len(places)} of {wanted.numel()} values changed"
        )
