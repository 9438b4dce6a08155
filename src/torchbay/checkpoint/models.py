"""Checking that a saved state matches a model, and loading it without a second copy."""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from torchbay.checkpoint.encoding import VERSIONS_ATTRIBUTE
from torchbay.checkpoint.states import Source, read_like, read_state, tensor_mismatches
from torchbay.core.messages import describe_error
from torchbay.distributed.dtensors import is_devices_subclass, is_in_blocks, local_block
from torchbay.errors import CheckpointError

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_EXTRA_STATE = "_extra_state"


def plain_name(name: str) -> str:
    """The name that a part of a model has without `torch.compile` or `checkpoint_wrapper`."""
    return ".".join(each for each in str(name).split(".") if each not in _WRAPPERS)


# Any, throughout: a state holds whatever its owner put there.
def with_plain_names(state: Any) -> Any:
    """A model's state, as the model that no wrapper is around would load it."""
    if not isinstance(state, Mapping) or all(plain_name(key) == key for key in state):
        return state
    plain = collections.OrderedDict((plain_name(key), value) for key, value in state.items())
    if (versions := getattr(state, VERSIONS_ATTRIBUTE, None)) is not None:
        # A wrapper comes before its layer, which takes its place.
        setattr(
            plain, VERSIONS_ATTRIBUTE, {plain_name(key): each for key, each in versions.items()}
        )
    return plain


class ModelLoad:
    """Checks a saved state against a model, and loads it."""

    def __init__(self, model: nn.Module, saved: Mapping[str, Any]) -> None:
        self._model, self._current = model, model.state_dict()
        own_keys = {plain_name(key): key for key in self._current}
        self._saved = {
            key if key in self._current else own_keys.get(plain_name(key), key): value
            for key, value in saved.items()
        }
        self._versions = _versions(saved, self._current)
        #: Buffers of another shape than the saved one. A model may resize those as it loads.
        self._resized = [key for key in self._saved if self._is_resized_buffer(key)]

    @property
    def state(self) -> Mapping[str, Any]:
        """The model's present state."""
        return self._current

    def mismatches(self) -> Iterator[str]:
        """The reasons why the state cannot be loaded, as far as they show without loading it."""
        current, saved = self._current, self._saved
        yield from (f"the checkpoint lacks {key}" for key in current if key not in saved)
        resized = set(self._resized)
        for key in saved:
            if key not in current and key not in resized:
                yield f"the model lacks {key}"
            elif key not in resized and _has_fixed_shape(key, current[key]):
                yield from tensor_mismatches(key, current[key], saved[key])

    @property
    def needs_trial(self) -> bool:
        return bool(self._resized)

    def try_buffers(self, source: Source, undo: contextlib.ExitStack) -> None:
        """Load the model's own state with the saved buffers, to see whether it resizes them."""
        state = self._new_state(self._current)
        for key in self._resized:
            path, _, name = key.rpartition(".")
            buffer: Tensor | None = self._model.get_buffer(key)
            undo.callback(setattr, self._model.get_submodule(path), name, buffer)
            if buffer is not None:
                undo.callback(setattr, buffer, "data", buffer.clone())
            state[key] = source.read(self._saved[key])
        problems = [
            problem
            for key in self._resized
            for problem in (
                tensor_mismatches(key, self._current[key], self._saved[key])
                if key in self._current
                else [f"the model lacks {key}"]
            )
        ]
        try:
            self._model.load_state_dict(state)
        except RuntimeError as error:
            named = [
                each for each, key in zip(problems, self._resized, strict=True) if key in str(error)
            ]
            raise CheckpointError(named[0] if named else describe_error(error)) from error
        self._current = self._model.state_dict()

    def fill(self, source: Source) -> None:
        state = self._new_state({})
        for key, saved in self._saved.items():
            own = self._current.get(key)
            if isinstance(saved, Tensor) and _has_fixed_shape(key, own):
                state[key] = read_like(source, saved, own, in_place=True)
            else:
                state[key] = read_state(source, saved, own)
        self._model.load_state_dict(state)

    def retyped(self) -> Iterator[Tensor]:
        """The parameters that had another dtype in the saved run."""
        for name, each in self._model.named_parameters():
            if getattr(self._saved.get(name), "dtype", each.dtype) != each.dtype:
                yield each

    def unequal_ties(self, source: Source) -> Iterator[tuple[str, str]]:
        """Two names of one parameter, under which different values were saved."""

        def total(key: str) -> str:
            return _local_sum(
                read_like(source, self._saved[key], self._current[key], in_place=False)
            )

        for name, first in _tied_names(self._model).items():
            is_saved = name != first and {name, first} <= self._saved.keys()
            if (
                is_saved
                and _has_fixed_shape(name, self._current[name])
                and total(name) != total(first)
            ):
                yield first, name

    def _new_state(self, values: Mapping[str, Any]) -> dict[str, Any]:
        state = collections.OrderedDict(values)
        if self._versions is not None:
            setattr(state, VERSIONS_ATTRIBUTE, self._versions)
        return state

    def _is_resized_buffer(self, key: str) -> bool:
        saved, own = self._saved[key], self._current.get(key)
        if not isinstance(saved, Tensor):
            return False
        if isinstance(own, Tensor) and (nn.parameter.is_lazy(own) or own.shape == saved.shape):
            return False
        try:
            buffer: Tensor | None = self._model.get_buffer(key)
        except AttributeError:
            return False
        # One that is None is not in the state yet.
        return buffer is None or isinstance(own, Tensor)


def _tied_names(model: nn.Module) -> dict[str, str]:
    """For each name of a parameter that has several, the first of them."""
    names: dict[Tensor, list[str]] = collections.defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return {name: tie[0] for tie in names.values() if len(tie) > 1 for name in tie}


def _local_sum(tensor: Tensor) -> str:
    """As text, in which NaN equals itself. Comparing the values would need a second copy."""
    local = local_block(tensor).tensor if is_in_blocks(tensor) else None
    if local is None or not (type(local) is Tensor or is_devices_subclass(local)):
        return ""
    return repr(local.sum().item()) if local.is_floating_point() and local.itemsize > 1 else ""


def _has_fixed_shape(key: str, value: object) -> bool:
    is_tensor = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return is_tensor and not key.endswith(_EXTRA_STATE)


def _versions(saved: object, current: object) -> dict[str, Any] | None:
    """The saved layers' versions, under the names that the layers have now."""
    versions: dict[str, Any] | None = getattr(saved, VERSIONS_ATTRIBUTE, None)
    if versions is None:
        return None
    by_name = {plain_name(name): each for name, each in versions.items()}
    names = getattr(current, VERSIONS_ATTRIBUTE, ())
    return versions | {
        name: by_name[plain_name(name)] for name in names if plain_name(name) in by_name
    }
