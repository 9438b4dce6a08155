"""Intel Gaudi. A process holds one card, which it calls ``hpu:0`` whichever card that is."""

import os

import attrs
import torch

from torchbay.accelerators.probing import existing_indices, import_problem, visibility
from torchbay.errors import MisconfigurationException
from torchbay.protocols import Devices

_VISIBILITY = "HABANA_VISIBLE_MODULES"
_CARD = "HLS_MODULE_ID"
_FULL_SERVER = 8


@attrs.define
class Hpu:
    # The devices all look alike, so the choice of cards has to travel with the backend.
    _cards: list[int] = attrs.field(init=False, factory=lambda: [0])
    _is_set_up: bool = attrs.field(init=False, default=False)

    def parse_devices(self, devices: Devices) -> list[int]:
        cards = existing_indices(devices, self.auto_device_count(), _VISIBILITY)
        if cards != list(range(len(cards))) and self._module_ids() is None:
            raise MisconfigurationException(
                f"the cards {cards} cannot be chosen by index: their module ids are unknown unless "
                f"all {_FULL_SERVER} cards are visible. Set {_VISIBILITY}, or ask for a count."
            )
        return cards

    def get_parallel_devices(self, devices: list[int]) -> list[torch.device]:
        self._cards = devices
        return [torch.device("hpu", 0)] * len(devices)

    def auto_device_count(self) -> int:
        from habana_frameworks.torch import hpu

        return hpu.device_count()

    def is_available(self) -> bool:
        return self.unavailable_reason() is None

    def unavailable_reason(self) -> str | None:
        if problem := import_problem("habana_frameworks.torch.hpu"):
            return problem
        from habana_frameworks.torch import hpu

        return None if hpu.is_available() else f"the driver shows no card{visibility(_VISIBILITY)}"

    def auto_priority(self) -> int:
        return 40

    def supported_precisions(self) -> list[str]:
        from habana_frameworks.torch import hpu

        # Asking for the name takes a card. Until this process may, the worker is left to refuse.
        may_ask = self._is_set_up or hpu.is_initialized()
        is_first_generation = may_ask and hpu.get_device_name().upper() == "GAUDI"
        return ["32-true", "bf16-mixed", *([] if is_first_generation else ["16-mixed"])]

    def why_unsupported(self, precision: str) -> str:
        return "first-generation Gaudi has no float16"

    def setup_environment(self, root_device: torch.device) -> None:
        if module_ids := self._module_ids():
            self._claim(module_ids)
        self._is_set_up = True
        import habana_frameworks.torch.core  # noqa: F401 - the import gives torch the device

    def distributed_backend(self) -> str:
        # The import registers "hccl". It reads LOCAL_RANK and WORLD_SIZE, which every worker has.
        from habana_frameworks.torch.distributed import hccl

        hccl.initialize_distributed_hpu()
        return "hccl"

    def mark_step(self) -> None:
        from habana_frameworks.torch import core

        core.mark_step()

    def synchronize(self, device: torch.device) -> None:
        from habana_frameworks.torch import hpu

        hpu.synchronize()

    def get_device_stats(self, device: torch.device) -> dict[str, float]:
        from habana_frameworks.torch import hpu

        stats = hpu.memory_stats()
        return {
            "allocated_bytes": stats["InUse"],
            "peak_allocated_bytes": stats["MaxInUse"],
            "total_bytes": stats["Limit"],
        }

    def _module_ids(self) -> list[str] | None:
        """The cards' ids, by index. Where they are unknown, the driver hands out any free card."""
        if listed := os.environ.get(_VISIBILITY):
            return [each.strip() for each in listed.split(",")]
        is_whole = self.auto_device_count() == _FULL_SERVER
        return [str(each) for each in range(_FULL_SERVER)] if is_whole else None

    def _claim(self, module_ids: list[str]) -> None:
        if len(self._cards) > 1:
            os.environ[_CARD] = module_ids[self._cards[int(os.environ["LOCAL_RANK"])]]
            return
        (card,) = self._cards
        held = os.environ.setdefault(_CARD, module_ids[card])
        if card != 0 and held != module_ids[card]:
            raise MisconfigurationException(
                f"Card {card} was asked for, but this process already uses another "
                f"({_CARD}={held}), and a process can use only one. "
                f"Unset {_CARD}, or start a new process."
            )
