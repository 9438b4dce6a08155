import pickle
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, ClassVar

class Pickler(pickle.Pickler):
    dispatch_table: ClassVar[Mapping[type, Callable[[Any], tuple[Any, ...]]]]  # type: ignore[misc]

def list_registry_pickle_by_value() -> set[str]: ...
def register_pickle_by_value(module: ModuleType) -> None: ...
def unregister_pickle_by_value(module: ModuleType) -> None: ...
