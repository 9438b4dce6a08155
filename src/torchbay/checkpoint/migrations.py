"""All that torchbay knows about older checkpoints.

Each function takes one part of a checkpoint of any release, and returns it as it is written now.
The part's owner calls it, because a user may store a loader's or a callback's state anywhere.
"""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

# Any: a checkpoint holds whatever its writer put there.
State: TypeAlias = Mapping[str, Any]


def run_state(state: State) -> State:
    """The first release did not name an optimizer's parameters, so those match by position."""
    optimizers = {
        key: {**each, "groups": [list(map(_parameter, group)) for group in each["groups"]]}
        for key, each in state.get("optimizers", {}).items()
    }
    return {"by_rank": {}, **state, "optimizers": optimizers}


def _parameter(entry: list[object] | None) -> list[object] | None:
    """Its first ``requires_grad`` was not saved. The opposite one makes a load restore the last."""
    return [*entry, not entry[2]] if entry and len(entry) == 3 else entry


def loader_state(state: State) -> State:
    if "version" not in state:
        unknown: State = {"seed": None, "is_split": None, "outline": {}, "snapshots": []}
        state = {**unknown, **state, "version": 2, "is_legacy": state["done"] > 0}
    if state["version"] == 3:
        state = {**state, "is_legacy": any(state["method"].values())}
    if state["version"] < 4:
        snapshots = [dict(each) for each in state["snapshots"]]
        for each in snapshots:
            if each.pop("drew_at_start_only"):
                each["rng"] = None
        state = {**state, "version": 4, "snapshots": snapshots}
    return state


def trainer_state(state: State) -> State:
    added: dict[str, object] = {
        "validated_at": 0,
        "validation": {},
        "hyperparameters": None,
        "owed_calls": [],
        "modes": None,
    }
    added |= {"run": None, "is_epoch_trained": False, "val_data": None, "own_callbacks": []}
    history = state["history"]
    if not isinstance(history, str):
        history = "".join(json.dumps(row) + "\n" for row in history)
    return {**added, **state, "history": history}


def log_state(state: State) -> State:
    """For `CSVLogger`."""
    return {"before": None, "rows": "", **state}


def keeper_state(state: State) -> State:
    """For `KeepCheckpoints`."""
    return {"parents": [], **state}


def kept_index(text: str) -> str:
    """The index of `KeepCheckpoints` was one JSON list, and is now a line for each file."""
    if not text.lstrip().startswith("["):
        return text
    return "".join(json.dumps(each) + "\n" for each in json.loads(text))


def monitor_state(state: State, goal: str) -> State:
    """For a callback that monitors a metric. The first release did not save which one."""
    return {"goal": goal, "judged_at": -1, **state}
