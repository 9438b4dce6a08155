"""Saving and loading with all ranks agreed on the outcome. A load checks before it changes."""

import contextlib
import copy
import os
import weakref
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchbay.checkpoint import agreement, file, migrations, states, storage
from torchbay.checkpoint.agreement import agreed
from torchbay.checkpoint.models import ModelLoad, with_plain_names
from torchbay.checkpoint.optimizers import OptimizerLoad, Origin, describe
from torchbay.checkpoint.shard_reader import ShardSource
from torchbay.checkpoint.shard_writer import write_sharded
from torchbay.checkpoint.states import RUN_KEY, VERSION_KEY, Source, Stateful, on_host, read_whole
from torchbay.core.messages import did_you_mean, listed, package_of, short_repr
from torchbay.distributed.collectives import Collectives
from torchbay.distributed.trees import map_leaves
from torchbay.errors import CheckpointError

_RESERVED = (VERSION_KEY, RUN_KEY)


# Any, throughout: a checkpoint holds whatever its writer put there.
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
        agreement.require_same_target(path, ranks)
        saved, compared, optimizers = {}, {}, {}
        for key, each in contents.items():
            saved[key] = each.state_dict() if isinstance(each, Stateful) else each
            if isinstance(each, nn.Module):
                saved[key] = with_plain_names(saved[key])
            elif isinstance(each, Optimizer):
                optimizers[key] = describe(each, contents, self._origins.get(each))
            elif isinstance(each, Stateful) and not getattr(each, "gathers_its_state", False):
                compared[key] = saved[key]
        run = {
            "random": ranks.all_gather(self._randomness.state()),
            "by_rank": agreement.states_by_rank(compared, ranks),
            "scaler": self._scaler.state_dict() if self._scaler else None,
            "kinds": {key: kind for key, each in contents.items() if (kind := _kind_of(each))},
            "optimizers": optimizers,
        }
        with storage.holding_plain_data(path, RecursionError):
            if sharded:
                write_sharded(path, {RUN_KEY: run, **saved}, ranks)
                return
            whole = on_host({RUN_KEY: run, **saved}, keep=ranks.is_main)
        with agreed(ranks):
            if ranks.is_main:
                file.write(path, whole)

    def load(self, path: str | os.PathLike[str], objects: Mapping[str, object]) -> dict[str, Any]:
        _require_keys(objects)
        path, ranks = _local_path(path), self._ranks
        for key, each in objects.items():
            _require_fillable(key, each)
        with contextlib.ExitStack() as held:
            with agreed(ranks):
                source = _open(path, held, verify=True)
            agreement.require_same_source(path, source.identity, ranks)
            with agreed(ranks):
                load = _Load(path, source, objects, self._origins)
                load.take_own_states(ranks)
            with agreed(ranks):
                if isinstance(source, ShardSource):
                    source.verify(ranks)
            with agreed(ranks):
                load.require_equal_ties()
                run = read_whole(source, {**source.contents[RUN_KEY], "by_rank": None})
                rest = load.rest(ranks)
            load.apply(ranks)
        self._randomness.restore(run["random"])
        if self._scaler and run["scaler"]:
            self._scaler.load_state_dict(run["scaler"])
        return rest


class _Load:
    """One load into several objects, which must match. They are not changed before `apply`."""

    def __init__(
        self,
        path: Path,
        source: Source,
        objects: Mapping[str, object],
        origins: MutableMapping[Optimizer, Origin],
    ) -> None:
        self._path, self._source, self._objects = path, source, objects
        self._saved = saved = source.contents
        given = {key: each for key, each in objects.items() if isinstance(saved.get(key), Mapping)}
        self._models = {
            key: ModelLoad(each, saved[key])
            for key, each in given.items()
            if isinstance(each, nn.Module)
        }
        described = saved[RUN_KEY]["optimizers"]
        self._parts = self._models | {
            key: OptimizerLoad(each, saved[key], described.get(key), self._models, origins)
            for key, each in given.items()
            if isinstance(each, Optimizer)
        }
        if problems := [problem for key in objects for problem in self._problems(key)]:
            headline = (
                f"{path} does not match the objects given, so nothing was loaded. Build them as "
                "they were when it was saved"
            )
            raise CheckpointError(listed(headline, problems))

    def take_own_states(self, ranks: Collectives) -> None:
        """Put this rank's copy in the place of rank 0's."""
        for key, by_rank in self._saved[RUN_KEY]["by_rank"].items():
            owner = self._objects.get(key)
            if len(by_rank) == ranks.world_size:
                self._saved[key] = by_rank[ranks.rank]
            # A prepared loader knows what to do on another number of ranks.
            elif isinstance(owner, Stateful) and package_of(type(owner)) != "torchbay":
                raise CheckpointError(
                    f"{self._path} has another state of the {type(owner).__name__} {key!r} for "
                    f"each of {len(by_rank)} ranks, but this run has {ranks.world_size}, so "
                    f"nothing was loaded. Use {len(by_rank)} ranks, or pass {{{key!r}: None}} to "
                    "get rank 0's state back."
                )

    def require_equal_ties(self) -> None:
        for model in self._models.values():
            for first, second in model.unequal_ties(self._source):
                raise CheckpointError(
                    f"{first} and {second} are tied in this model, but differ in {self._path}, so "
                    "nothing was loaded. Build the model as it was when it was saved."
                )

    def rest(self, ranks: Collectives) -> dict[str, Any]:
        """The other keys. No rank pays for a model or an optimizer that was not asked for."""
        rest, objects, is_file = {}, self._objects, isinstance(self._source, file.FileSource)
        for key, saved in self._saved.items():
            if _is_filled(objects.get(key)) or key in _RESERVED:
                continue
            is_unasked = bool(objects) and key not in objects and _is_large_state(saved)
            if not is_unasked or (is_file and ranks.is_main):
                rest[key] = read_whole(self._source, saved)
            elif is_file:
                rest[key] = saved  # Still mapped, so it takes memory only if it is used.
        return rest

    def apply(self, ranks: Collectives) -> None:
        source, saved = self._source, self._saved
        # Other objects can be checked only by loading them, so they go first and can be undone.
        with contextlib.ExitStack() as undo:
            for key, target in self._objects.items():
                matching = states.explained(
                    f"{key!r} of {self._path} does not match the {type(target).__name__} given",
                    "Nothing was loaded. Build the object as it was when it was saved.",
                )
                if key in self._models and any(ranks.all_gather(self._models[key].resized)):
                    with agreed(ranks), matching:
                        self._models[key].try_buffers(source, undo)
                elif isinstance(target, Stateful) and key not in self._parts:
                    before = copy.deepcopy(target.state_dict())
                    undo.callback(target.load_state_dict, before)
                    with agreed(ranks), matching:
                        target.load_state_dict(states.read_state(source, saved[key], before))
            undo.pop_all()
        for key, target in self._objects.items():
            if key in self._parts:
                with agreed(ranks):
                    self._parts[key].fill(source)
            elif isinstance(target, Tensor):
                with agreed(ranks), torch.no_grad():  # No copy is made if it was read in place.
                    target.copy_(states.read_like(source, saved[key], target, in_place=True))

    def _problems(self, key: str) -> Iterator[str]:
        if key not in self._saved:
            yield f"{key!r} is not in the checkpoint.{did_you_mean(key, self._saved)}"
            return
        target, saved = self._objects[key], self._saved[key]
        kind, saved_kind = _kind_of(target), self._saved[RUN_KEY]["kinds"].get(key)
        if kind and saved_kind and kind != saved_kind:
            yield f"{key!r}: it is {kind}, but the checkpoint has the state of {saved_kind}"
        elif isinstance(target, Tensor):
            yield from states.tensor_mismatches(f"{key!r}: it", target, saved)
        elif key in self._parts:
            yield from (f"{key!r}: {each}" for each in self._parts[key].mismatches())
        elif isinstance(target, nn.Module | Optimizer):
            yield f"{key!r}: the checkpoint has a {type(saved).__name__}, not a state dict"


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


def _kind_of(owner: object) -> str | None:
    """The name of torch's own class behind an optimizer or scheduler, which accept any state."""
    kinds = type(owner).__mro__ if isinstance(owner, Optimizer | LRScheduler) else ()
    return next(
        (each.__name__ for each in kinds if each.__module__.startswith("torch.optim")), None
    )


def _is_large_state(saved: object) -> bool:
    """Whether this is the state of a model or of an optimizer."""
    is_optimizers = isinstance(saved, Mapping) and {"state", "param_groups"} <= saved.keys()
    return is_optimizers or hasattr(saved, states.VERSIONS_ATTRIBUTE)


def _is_filled(value: object) -> bool:
    return isinstance(value, Stateful | Tensor)


def _require_fillable(key: str, given: object) -> None:
    def refuse(part: object, at: object) -> None:
        if part is not given:
            raise CheckpointError(
                f"load cannot fill the {type(given).__name__} given as {key!r}. Give each tensor "
                f"or object a key of its own, or pass {{{key!r}: None}} and use the result."
            )

    map_leaves(given, refuse, _is_filled)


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
