"""What the FSDP runtime remembers of each parameter."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from torchbay.distributed.dtensors import is_sharded
from torchbay.errors import MisconfigurationException
from torchbay.strategies.autograd_graph import trainable


@attrs.define(eq=False)
class Weight:
    """One parameter, which FSDP swaps for a gathered one while its unit runs."""

    module: nn.Module
    name: str
    #: The program's hooks from before sharding. Any: torch leaves them untyped.
    gradient_hooks: list[Callable[[Tensor], Any]]
    accumulation_hooks: list[Callable[[Tensor], Any]]
    sharded: nn.Parameter = attrs.field(init=False)
    gathered: Tensor | None = None
    #: Whether its gradient is more than the zeros that stand in for a missing one.
    is_used: bool = True
    #: The sharded parameter's own storage and its local tensor, as they were last seen.
    _data: tuple[object, object] = (None, None)
    _forwards: int = 0
    #: The gathered weight's count of changes in place as its unit began, and perhaps its sum.
    _before: tuple[int, str | None] = (0, None)

    @property
    def path(self) -> str:
        return f"{type(self.module).__name__}.{self.name}"

    def take_sharded(self) -> None:
        self.sharded = self.module.get_parameter(self.name)
        self.require_data_not_replaced()
        with trainable([self.sharded]):  # A penalty on the weights reaches the shard itself.
            self.sharded.register_hook(unserializable_hook(lambda _: self.note_use()))  # type: ignore[no-untyped-call]

    def note_use(self) -> None:
        self.is_used = True

    def begin_forward(self) -> None:
        # An edit through `data` is not counted. A sum shows it, but has to be read back.
        self._forwards += 1
        self._before = self._marks(is_summed=self._forwards.bit_count() == 1)

    def require_not_edited(self) -> None:
        version, total = self._before
        new_version, new_total = self._marks(is_summed=total is not None)
        if (version, total) != (new_version, new_total):
            raise MisconfigurationException(
                f"Under strategy='fsdp', forward changed {self.path} in place, but it has only a "
                "temporary copy. Change it after the step, make it a buffer, or use strategy='ddp'."
            )

    def _marks(self, *, is_summed: bool) -> tuple[int, str | None]:
        weight = self.module.get_parameter(self.name).detach()
        version = 0 if weight.is_inference() else weight._version  # noqa: SLF001
        # As text, in which NaN equals itself.
        return version, repr(weight.float().abs().sum().item()) if is_summed else None

    def require_data_not_replaced(self) -> None:
        """Assigning to a DTensor's `data` changes its storage, and silently not its values."""
        storage, local = self._data
        self._data = self.sharded.untyped_storage(), getattr(self.sharded, "_local_tensor", None)
        if local is self._data[1] and storage is not self._data[0]:
            raise MisconfigurationException(
                f"Under strategy='fsdp', assigning to the data of {self.path} has no effect. "
                "Change it in place, with copy_ or clamp_ under torch.no_grad()."
            )


def weights_of(unit: nn.Module) -> Iterable[Weight]:
    """The parameters that no inner unit has taken."""
    for path, parameter in unit.named_parameters():
        if not is_sharded(parameter):
            owner, _, name = path.rpartition(".")
            before = parameter._backward_hooks or {}  # noqa: SLF001
            after = parameter._post_accumulate_grad_hooks or {}  # noqa: SLF001
            yield Weight(unit.get_submodule(owner), name, [*before.values()], [*after.values()])
