"""Which parts of a model are in train mode, and which in eval mode.

Modes change only through ``train()``, which a layer may override, as LoRA does to merge weights.
"""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from torchbay.errors import MisconfigurationException


@contextlib.contextmanager
def keeping_modes(modules: Iterable[nn.Module]) -> Iterator[None]:
    """On exit each module has its old mode. Parents must come before their children."""
    modes = [(module, module.training) for module in modules]
    try:
        yield
    finally:
        for module, was_training in modes:
            if module.training != was_training:
                module.train(was_training)


class TrainMode:
    """Puts a model in train mode, except for frozen parts that the user has put in eval mode.

    A part in eval mode that has trainable weights may be a pretrained backbone, or a teacher that
    must not change. Only its first gradients tell, and a teacher is then refused.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model = model
        parts = {
            f"{path}.{name}".lstrip("."): part
            for path, parent in model.named_modules()
            for name, part in (parent.named_children() if parent.training else ())
            if not part.training
        }
        own = {id(each) for each in model.parameters()}
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        self._trained = held & own or own  # An optimizer may hold flat copies instead.
        frozen = [each for each in parts.values() if not self._has_weights_to_train(each)]
        with keeping_modes(layer for part in frozen for layer in part.modules()):
            model.train()
        self._switched = {name: part for name, part in parts.items() if part.training}
        self._first = self._in_eval_mode()
        #: The parts whose mode has changed and that have had no gradient yet, with their buffers
        #: as they were, and the hooks that see them run.
        self.doubtful: dict[str, tuple[list[Tensor], contextlib.ExitStack]] = {}
        self._called: set[str] = set()

    def watch(self, cleanups: contextlib.ExitStack, *, is_resumed: bool) -> None:
        """Call it after the callbacks have started, which may freeze more."""
        for name, part in self._switched.items():
            if self._has_weights_to_train(part):
                hooks = cleanups.enter_context(contextlib.ExitStack())
                self.doubtful[name] = [each.clone() for each in part.buffers()], hooks

                # A function, not a method: a deep copy of the model must not copy this object.
                def note(layer: nn.Module, _: object, name: str = name) -> None:
                    if layer.training:
                        self._called.add(name)

                for layer in filter(_depends_on_mode, part.modules()):
                    hooks.enter_context(layer.register_forward_pre_hook(note))
            elif part.training and not is_resumed:
                part.eval()

    def state(self) -> list[list[str]]:
        return [self._first, self._in_eval_mode()]

    def restore(self, state: Sequence[list[str]] | None) -> None:
        """Go on in the modes that callbacks had set, unless the script now starts in others."""
        if state and state[0] == self._first:
            in_eval = set(state[1])
            for name, module in self._model.named_modules():
                if module.training == (name in in_eval):
                    module.train(not module.training)

    def check(self, *, has_stepped: bool) -> None:
        """Call it before a step and after it: a strategy may drop unused gradients in between."""
        for name in sorted(self._called & self.doubtful.keys()):
            part, (buffers, hooks) = self._switched[name], self.doubtful[name]
            if all(each.grad is None for each in part.parameters()):
                for buffer, before in zip(part.buffers(), buffers, strict=False):
                    buffer.detach().copy_(before)
                raise MisconfigurationException(
                    f"{name!r} was in eval mode and gets no gradient, but its weights are not "
                    "frozen, so it is not known which mode it should run in. Call "
                    ".requires_grad_(False) on it to keep it in eval mode, or else .train()."
                )
            if has_stepped:
                hooks.close()
                del self.doubtful[name]

    def _in_eval_mode(self) -> list[str]:
        return [name for name, module in self._model.named_modules() if not module.training]

    def _has_weights_to_train(self, part: nn.Module) -> bool:
        """Norm layers are left out: their statistics are often frozen while their weights learn."""
        return any(
            each.requires_grad and id(each) in self._trained
            for layer in part.modules()
            # By name, because libraries derive their own norm layers from nn.Module.
            if not any("Norm" in kind.__name__ for kind in type(layer).__mro__)
            for each in layer.parameters(recurse=False)
        )


def _depends_on_mode(layer: nn.Module) -> bool:
    """Whether its code reads ``training``. A scripted layer takes no hooks."""
    kinds = [each for each in type(layer).__mro__ if each is not nn.Module]
    methods = (inspect.unwrap(m) for k in kinds for m in vars(k).values() if inspect.isfunction(m))
    names = (getattr(getattr(each, "__code__", None), "co_names", ()) for each in methods)
    return not isinstance(layer, ScriptModule) and any("training" in each for each in names)
