"""Saving and loading with all ranks agreed on the outcome."""

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
from torch import Tensor
from torch.optim import Optimizer

from torchbay.checkpoint import file, migrations, storage
from torchbay.checkpoint.agreement import (
    agreed,
    require_same_source,
    state_digests,
    warn_of_different_states,
    warn_of_other_targets,
)
from torchbay.checkpoint.encoding import VERSIONS_ATTRIBUTE
from torchbay.checkpoint.loading import Load, kind_of
from torchbay.checkpoint.optimizers import Parameters, describe
from torchbay.checkpoint.shard_reader import ShardSource
from torchbay.checkpoint.shard_writer import write_sharded
from torchbay.checkpoint.states import RUN_KEY, VERSION_KEY, Source, Stateful, on_host, read_whole
from torchbay.core.messages import short_repr, warn
from torchbay.distributed.collectives import Collectives
from torchbay.distributed.trees import map_leaves
from torchbay.errors import CheckpointError

_RESERVED = (VERSION_KEY, RUN_KEY)


# Any: each library has a shape of its own for its state.
class RandomState(Protocol):
    def state(self) -> dict[str, Any]: ...
    def restore(self, states: Sequence[dict[str, Any]], /) -> None: ...


@attrs.frozen
class Checkpointer:
    _ranks: Collectives
    _randomness: RandomState
    _scaler: Stateful | None
    _first_groups: weakref.WeakKeyDictionary[Optimizer, int] = attrs.field(
        factory=weakref.WeakKeyDictionary, init=False
    )

    def watch(self, optimizer: Optimizer) -> None:
        """Note a new optimizer's groups, so that `load` can add those that it gains later."""
        self._first_groups[optimizer] = len(optimizer.param_groups)

    def save(
        self, path: str | os.PathLike[str], contents: Mapping[str, object], *, sharded: bool = False
    ) -> None:
        _require_keys(contents)
        path, ranks = _local_path(path), self._ranks
        warn_of_other_targets(path, ranks)
        states = {
            key: each.state_dict() if isinstance(each, Stateful) else each
            for key, each in contents.items()
        }
        parameters = Parameters(contents, states)
        digests = state_digests(contents, states) if ranks.world_size > 1 else {}
        gathered = ranks.all_gather((self._randomness.state(), digests))
        run = {
            "random": [random for random, _ in gathered],
            "scaler": self._scaler.state_dict() if self._scaler else None,
            "kinds": {key: kind for key, each in contents.items() if (kind := kind_of(each))},
            "optimizers": {
                key: describe(each, parameters, self._first_groups.get(each))
                for key, each in contents.items()
                if isinstance(each, Optimizer)
            },
        }
        if ranks.is_main:
            warn_of_different_states(contents, [theirs for _, theirs in gathered])
        try:
            if sharded:
                write_sharded(path, {RUN_KEY: run, **states}, ranks)
                return
            whole = on_host(states, keep=ranks.is_main)
        except RecursionError as error:
            raise file.not_plain_data(path, error) from None
        with agreed(ranks):
            if ranks.is_main:
                file.write(path, {RUN_KEY: run, **whole})

    # Any: a checkpoint holds whatever its writer put there.
    def load(self, path: str | os.PathLike[str], objects: Mapping[str, object]) -> dict[str, Any]:
        _require_keys(objects)
        path, ranks = _local_path(path), self._ranks
        with agreed(ranks):
            source = _open(path, verify=True)
        require_same_source(path, source.identity, ranks)
        with agreed(ranks):
            load = Load(path, source.contents, objects)
            load.require_fit()
        place = source.place if isinstance(source, ShardSource) else None
        peers = [rank for rank, each in enumerate(ranks.all_gather(place)) if each == place]
        filled = [key for key, each in objects.items() if isinstance(each, Stateful | Tensor)]
        with agreed(ranks):
            if isinstance(source, ShardSource):
                source.verify(peers.index(ranks.rank), len(peers))
        with agreed(ranks):
            run = read_whole(source, source.contents[RUN_KEY])
            rest = self._rest(source, objects, filled)
        load.apply(source, ranks)
        self._randomness.restore(run["random"])
        if self._scaler and run["scaler"]:
            self._scaler.load_state_dict(run["scaler"])
        first_groups = {key: each["first_groups"] for key, each in run["optimizers"].items()}
        for key, each in objects.items():
            if isinstance(each, Optimizer) and key in first_groups:
                self._first_groups[each] = first_groups[key]
            if key not in filled and _holds_state(each):
                warn(
                    f"load does not fill the {type(each).__name__} given as {key!r}; it returns "
                    "the saved value under that key. Give each tensor or object a key of its own, "
                    f"or pass {{{key!r}: None}} and use the result."
                )
        load.warn_of_changes()
        return rest

    def _rest(
        self, source: Source, objects: Mapping[str, object], filled: Sequence[str]
    ) -> dict[str, Any]:
        """The other keys. No rank pays for a model or an optimizer that was not asked for."""
        rest = {}
        for key, saved in source.contents.items():
            if key in filled or key in _RESERVED:
                continue
            is_unasked = bool(objects) and key not in objects and _is_large_state(saved)
            if not is_unasked or (isinstance(source, file.FileSource) and self._ranks.is_main):
                rest[key] = read_whole(source, saved)
            elif isinstance(source, file.FileSource):
                rest[key] = saved  # Still mapped, so it takes memory only if it is used.
        return rest


def require_loadable(path: Path, objects: Mapping[str, object]) -> None:
    """Raise what `load` would, as far as that shows without reading a tensor."""
    Load(path, _open(path, verify=False).contents, objects).require_fit()


def _open(path: Path, *, verify: bool) -> Source:
    found = storage.locate(path)
    is_folder = os.path.isdir(found)  # noqa: PTH112 - Path.is_dir raises where it may not look
    source = ShardSource(found) if is_folder else file.FileSource(found, verify=verify)
    source.contents[RUN_KEY] = migrations.run_state(source.contents[RUN_KEY])
    return source


def _is_large_state(saved: object) -> bool:
    """Whether this is the state of a model or of an optimizer."""
    is_optimizers = isinstance(saved, Mapping) and {"state", "param_groups"} <= saved.keys()
    return is_optimizers or hasattr(saved, VERSIONS_ATTRIBUTE)


def _holds_state(value: object) -> bool:
    """Whether this is a container of things that `load` would fill if each had its own key."""
    found: list[object] = []
    map_leaves(
        value, lambda each, _: found.append(each), lambda each: isinstance(each, Stateful | Tensor)
    )
    return bool(found)


def _local_path(path: str | os.PathLike[str]) -> Path:
    if isinstance(path, str) and storage.is_url(path):
        raise CheckpointError(
            f"{short_repr(path)} is a URL, but a checkpoint needs a path in the file system. Mount "
            "the storage, or copy the checkpoint to or from it."
        )
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on "~name"


def _require_keys(contents: object) -> None:
    if not isinstance(contents, Mapping):
        raise CheckpointError(
            f"A checkpoint's contents must be a mapping, not a {type(contents).__name__}. "
            'Name each part, as in {"model": model}.'
        )
    for key in contents:
        if not isinstance(key, str) or key in _RESERVED:
            raise CheckpointError(
                f"{short_repr(key)} cannot be a key of a checkpoint: keys must be strings other "
                f"than {' and '.join(map(repr, _RESERVED))}. Choose another key."
            )
