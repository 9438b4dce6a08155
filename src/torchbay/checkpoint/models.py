"""Checking that a saved state matches a model, and loading it without a second copy."""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from torchbay.checkpoint.states import (
    VERSIONS_ATTRIBUTE,
    Source,
    read_like,
    read_state,
    tensor_mismatches,
)
from torchbay.distributed.digests import digest
from torchbay.distributed.dtensors import is_in_blocks, local_block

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
        self.model, self._current = model, model.state_dict()
        own_keys = {plain_name(key): key for key in self._current}
        self._saved = {
            key if key in self._current else own_keys.get(plain_name(key), key): value
            for key, value in saved.items()
        }
        self._versions = _versions(saved, self._current)
        #: Buffers of another shape than the saved one. A model may resize those as it loads.
        self.resized = [key for key in self._saved if self._is_resized_buffer(key)]

    def mismatches(self) -> Iterator[str]:
        """The reasons why the state cannot be loaded, as far as they show without loading it."""
        current, saved = self._current, self._saved
        yield from (f"the checkpoint lacks {key}" for key in current if key not in saved)
        resized = set(self.resized)
        for key in saved:
            if key not in current and key not in resized:
                yield f"the model lacks {key}"
            elif key not in resized and _has_fixed_shape(key, current[key]):
                yield from tensor_mismatches(key, current[key], saved[key])

    def try_buffers(self, source: Source, undo: contextlib.ExitStack) -> None:
        """Load the model's own state with the saved buffers, to see whether it resizes them."""
        state = self._new_state(self._current)
        for key in self.resized:
            path, _, name = key.rpartition(".")
            buffer: Tensor | None = self.model.get_buffer(key)
            undo.callback(setattr, self.model.get_submodule(path), name, buffer)
            if buffer is not None:
                undo.callback(setattr, buffer, "data", buffer.clone())
            state[key] = source.read(self._saved[key])
        self.model.load_state_dict(state)
        self._current = self.model.state_dict()

    def fill(self, source: Source) -> None:
        state = self._new_state({})
        for key, saved in self._saved.items():
            own = self._current.get(key)
            if isinstance(saved, Tensor) and _has_fixed_shape(key, own):
                state[key] = read_like(source, saved, own, in_place=True)
            else:
                state[key] = read_state(source, saved, own)
        self.model.load_state_dict(state)

    def templates(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter, with a tensor of its true shape and sharding, which ZeRO's lack."""
        for name, each in self.model.named_parameters():
            if isinstance(template := self._current.get(name), Tensor):
                yield each, template

    def retyped(self) -> Iterator[Tensor]:
        """The parameters that had another dtype in the saved run."""
        for name, each in self.model.named_parameters():
            if getattr(self._saved.get(name), "dtype", each.dtype) != each.dtype:
                yield each

    def unequal_ties(self, source: Source) -> Iterator[tuple[str, str]]:
        """Two names of one parameter, under which different values were saved."""

        def fingerprint(key: str) -> str | None:  # Comparing the values would need both at once.
            read = read_like(source, self._saved[key], self._current[key], in_place=False)
            return digest(local_block(read).tensor) if is_in_blocks(read) else None

        firsts: dict[Tensor, str] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            first = firsts.setdefault(parameter, name) if name in self._saved else name
            if name != first and fingerprint(name) != fingerprint(first):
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
            buffer: Tensor | None = self.model.get_buffer(key)
        except AttributeError:
            return False
        # One that is None is not in the state yet.
        return buffer is None or isinstance(own, Tensor)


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
