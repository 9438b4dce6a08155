"""Fillers: the batches that a rank repeats at weight 0 once it has none left."""

import torch

from torchbay.errors import MisconfigurationException

_REMEDY = "Pass drop_last=True to the DataLoader, so that no rank runs out of batches."


class Weight(float):
    """A batch's weight, which tells the backward pass whether that batch is a filler."""

    is_filler = False

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


class FillerWeight(Weight):
    is_filler = True


class Fillers:
    """Synced batch norm and `all_gather` run before they can be told their batch's weight.

    They go by the batches that the open loaders gave last, and the weight then has to agree.
    """

    def __init__(self) -> None:
        #: For each open pass, whether its latest batch is a filler, and which ranks have data.
        self.latest: dict[object, tuple[bool, tuple[bool, ...]]] = {}
        self._assumed: bool | None = None

    def is_in_use(self) -> bool:
        answers = [own for own, _ in self.latest.values()]
        if len(set(self.latest.values())) > 1:  # By all ranks' batches, so that all refuse.
            raise MisconfigurationException(
                "Several loaders are being read, and on some rank only some have run out of "
                f"batches, so it is not known whether this batch counts. {_REMEDY}"
            )
        self._assumed = any(answers) if torch.is_grad_enabled() else self._assumed
        return any(answers)

    def confirm(self, weight: float) -> None:
        if isinstance(weight, Weight) and self._assumed not in (None, weight.is_filler):
            raise MisconfigurationException(
                "This weight is not that of the batch which the loader gave last, and one of the "
                "two is a repeated batch, so synced batch norm or all_gather has counted the "
                f"wrong one. Use each batch before you read the next. {_REMEDY}"
            )

    def forget(self) -> None:
        self._assumed = None
