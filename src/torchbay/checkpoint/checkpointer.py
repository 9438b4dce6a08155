"""Saving and loading with all ranks agreed on the outcome."""

import contextlib
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbay.checkpoint import file, migrations, storage
from torchbay.checkpoint.agreement import (
    agreed,
    require_same_source,
    require_same_target,
    states_by_rank,
)
from torchbay.checkpoint.encoding import VERSIONS_ATTRIBUTE
from torchbay.checkpoint.loading import Load, kind_of
from torchbay.checkpoint.models import with_plain_names
from torchbay.checkpoint.optimizers import Origin, Parameters, describe
from torchbay.checkpoint.shard_reader import ShardSource
from torchbay.checkpoint.shard_writer import write_sharded
from torchbay.checkpoint.states import RUN_KEY, VERSION_KEY, Source, Stateful, on_host, read_whole
from torchbay.core.messages import package_of, short_repr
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
    _origins: weakref.WeakKeyDictionary[Optimizer, Origin] = attrs.field(
        factory=weakref.WeakKeyDictionary, init=False
    )

    def watch(self, optimizer: Optimizer) -> None:
        """Note how the script built an optimizer, so that `load` can redo what changed later."""
        self._origins[optimizer] = Origin.of(optimizer)

    def save(
        self, path: str | os.PathLike[str], contents: Mapping[str, object], *, sharded: bool = False
    ) -> None:
        _require_keys(contents)
        path, ranks = _local_path(path), self._ranks
        require_same_target(path, ranks)
        states = {
            key: each.state_dict() if isinstance(each, Stateful) else each
            for key, each in contents.items()
        }
        parameters = Parameters(contents, states)
        compared = {
            key: states[key]
            for key, each in contents.items()
            if isinstance(each, Stateful) and not isinstance(each, nn.Module | Optimizer)
            if not getattr(each, "gathers_its_state", False)
        }
        run = {
            "random": ranks.all_gather(self._randomness.state()),
            "by_rank": states_by_rank(compared, ranks),
            "scaler": self._scaler.state_dict() if self._scaler else None,
            "kinds": {key: kind for key, each in contents.items() if (kind := kind_of(each))},
            "optimizers": {
                key: describe(each, parameters, self._origins.get(each))
                for key, each in contents.items()
                if isinstance(each, Optimizer)
            },
        }
        for key, each in contents.items():
            states[key] = (
                with_plain_names(states[key]) if isinstance(each, nn.Module) else states[key]
            )
        try:
            if sharded:
                write_sharded(path, {RUN_KEY: run, **states}, ranks)
                return
            whole = on_host(states, keep=ranks.is_main)
            run = on_host(run)
        except RecursionError as error:
            raise file.not_plain_data(path, error) from None
        with agreed(ranks):
            if ranks.is_main:
                file.write(path, {RUN_KEY: run, **whole})

    # Any: a checkpoint holds whatever its writer put there.
    def load(self, path: str | os.PathLike[str], objects: Mapping[str, object]) -> dict[str, Any]:
        _require_keys(objects)
        path, ranks = _local_path(path), self._ranks
        for key, each in objects.items():
            if not isinstance(each, Stateful | Tensor) and _holds_state(each):
                raise CheckpointError(
                    f"load cannot fill the {type(each).__name__} given as {key!r}. Give each "
                    f"tensor or object a key of its own, or pass {{{key!r}: None}} and use the "
                    "result."
                )
        with contextlib.ExitStack() as held:
            with agreed(ranks):
                source = _open(path, held, verify=True)
            require_same_source(path, source.identity, ranks)
            return self._load(path, source, objects)

    def _load(self, path: Path, source: Source, objects: Mapping[str, object]) -> dict[str, Any]:
        ranks = self._ranks
        with agreed(ranks):
            self._take_own_states(path, source, objects)
            load = Load(path, source.contents, objects, self._origins)
            load.require_fit()
        place = source.place if isinstance(source, ShardSource) else None
        peers = [rank for rank, each in enumerate(ranks.all_gather(place)) if each == place]
        filled = [key for key, each in objects.items() if isinstance(each, Stateful | Tensor)]
        with agreed(ranks):
            if isinstance(source, ShardSource):
                source.verify(peers.index(ranks.rank), len(peers))
        with agreed(ranks):
            load.require_equal_ties(source)
            run = read_whole(source, {**source.contents[RUN_KEY], "by_rank": None})
            rest = self._rest(source, objects, filled)
        load.apply(source, ranks)
        self._randomness.restore(run["random"])
        if self._scaler and run["scaler"]:
            self._scaler.load_state_dict(run["scaler"])
        return rest

    def _take_own_states(self, path: Path, source: Source, objects: Mapping[str, object]) -> None:
        """Put this rank's copy in the place of rank 0's."""
        for key, states in source.contents[RUN_KEY]["by_rank"].items():
            owner = objects.get(key)
            if len(states) == self._ranks.world_size:
                source.contents[key] = states[self._ranks.rank]
            # A prepared loader knows what to do on another number of ranks.
            elif isinstance(owner, Stateful) and package_of(type(owner)) != "torchbay":
                raise CheckpointError(
                    f"{path} has another state of the {type(owner).__name__} {key!r} for each of "
                    f"{len(states)} ranks, but this run has {self._ranks.world_size}, so nothing "
                    f"was loaded. Use {len(states)} ranks, or pass {{{key!r}: None}} to get rank "
                    "0's state back."
                )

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
    with contextlib.ExitStack() as held:
        Load(path, _open(path, held, verify=False).contents, objects, {}).require_fit()


# Any: a checkpoint holds whatever its writer put there.
def peek(path: Path, key: str) -> Any:
    """One entry, whose tensors must not be used; ``None`` if it cannot be had."""
    with contextlib.suppress(CheckpointError), contextlib.ExitStack() as held:
        return _open(path, held, verify=False).contents.get(key)
    return None


def _open(path: Path, held: contextlib.ExitStack, *, verify: bool) -> Source:
    found = storage.locate(path)
    is_folder = os.path.isdir(found)  # noqa: PTH112 - Path.is_dir raises where it may not look
    source = ShardSource(found, held) if is_folder else file.FileSource(found, verify=verify)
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
