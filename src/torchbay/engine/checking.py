"""Refusing what would make the ranks' models differ, such as a layer added after `prepare`."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.core.messages import first_names
from torchbay.distributed.dtensors import is_sharded
from torchbay.errors import MisconfigurationException


class Inventory:
    """What a model held when it was last prepared."""

    def __init__(self, model: nn.Module) -> None:
        #: By id. Holding them keeps their ids from being reused.
        self.parameters = {id(each): each for each in model.parameters()}
        #: Also the names whose buffer is ``None`` so far.
        self._buffers = {each: set(each._buffers) for each in model.modules()}  # noqa: SLF001
        named = model.named_parameters(remove_duplicate=False)
        #: Under these names, a strategy puts gathered copies for a while.
        self._sharded = {name for name, each in named if is_sharded(each)}

    def new_tensors(self, model: nn.Module) -> dict[Tensor, str]:
        """With their names. In a module that is not new, a non-persistent buffer is a cache."""
        found: dict[Tensor, str] = {}
        for path, module in model.named_modules():
            is_old = module in self._buffers
            for name, each in module.named_parameters(path, recurse=False):
                if id(each) not in self.parameters and not (is_old and name in self._sharded):
                    found.setdefault(each, name)
            for name, buffer in module.named_buffers(recurse=False):
                is_cache = is_old and name in module._non_persistent_buffers_set  # noqa: SLF001
                if not (is_cache or name in self._buffers.get(module, ())):
                    found.setdefault(buffer, f"{path}.{name}".lstrip("."))
        return found


def require_prepared(
    optimizer: Optimizer, held: Mapping[int, Tensor], models: Mapping[nn.Module, Inventory]
) -> None:
    """On several ranks, anything else would differ between them."""
    unknown = set(held).difference(*[each.parameters for each in models.values()])
    for model, inventory in models.items():
        is_stepped = not held.keys().isdisjoint(inventory.parameters)
        added = inventory.new_tensors(model) if is_stepped or unknown else {}
        if added and (is_stepped or not unknown.isdisjoint(map(id, added))):
            raise MisconfigurationException(
                f"The {type(model).__name__} gained {first_names([*added.values()])} after "
                "prepare, so the ranks' copies may differ. Call worker.prepare(model) again after "
                "changing a model, before its next forward pass."
            )
    is_own_optimizer = len(unknown) == len(held)
    for each in (held[key] for key in unknown):
        # A plain tensor with an optimizer of its own is each rank's, such as a perturbed input.
        if each.grad is not None and (isinstance(each, nn.Parameter) or not is_own_optimizer):
            raise MisconfigurationException(
                f"The {type(optimizer).__name__} trains a parameter of shape {tuple(each.shape)} "
                "outside every prepared model, whose gradient is not averaged. Put it in a module, "
                "and prepare that. If each rank is to have its own, make it a plain tensor with "
                "requires_grad=True, and give it an optimizer of its own."
            )


def require_no_renormalizing(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise MisconfigurationException(
                f"The embedding {name or type(module).__name__!r} has a max_norm, which changes "
                "only the rows that a rank looks up, so the ranks' weights would differ. Leave it "
                "out, and renormalize the whole weight after each step."
            )
