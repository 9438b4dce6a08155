"""What the script has changed in installed libraries, which is sent or refused.

A library also changes its own variables as it runs, and to copy those would break it. So only the
places that the user's code assigns to, or that hold the user's code, are compared.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import sys
import warnings
from collections.abc import Collection, Iterator

import attrs
import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from torchbay.core.messages import first_names
from torchbay.launch.fingerprints import fingerprint
from torchbay.launch.pickling import can_pickle
from torchbay.launch.references import ATOMS, home
from torchbay.launch.refusals import not_sent
from torchbay.launch.sources import Variable, is_library, namespace

# Their hooks only show errors and warnings.
_REPORTERS = ("sys", "threading", "warnings")


@attrs.frozen
class Patches:
    #: What each place must hold in the end.
    digests: dict[Variable, str | None] = attrs.field(factory=dict)
    #: The user's modules that define some of that. Importing one may patch the same again.
    modules: list[str] = attrs.field(factory=list)
    #: The classes of the active torch function modes and dispatch modes.
    modes: list[str] = attrs.field(factory=list)
    default_device: str = "cpu"

    @classmethod
    def find(cls, modules: Collection[str]) -> tuple[Patches, dict[Variable, object]]:
        """Those that the script and `modules` have made, and the values to send with the task.

        These are plain values and the script's own code. The library may rely on the identity of
        any other object.
        """
        own = ["__main__", *modules]
        assigned = (pair for module in own for pair in _assigned_by(module))
        found = dict([*_holding_code_of(set(own)), *assigned])
        found = {each: value for each, value in found.items() if each.module not in _REPORTERS}
        values = {
            each: value
            for each, value in found.items()
            if type(value) in ATOMS or (home(value) == "__main__" and can_pickle(value))
        }
        homes = set(map(home, found.values()))
        defining = [each for each in modules if each in homes]
        # ``torch.get_default_device()`` would start the device's runtime.
        devices = ["cpu", *(each.device for each in _modes() if isinstance(each, DeviceContext))]
        digests = {each: _digest_here(each) for each in found}
        return cls(digests, defining, _mode_names(), str(devices[-1])), values

    def apply(self, values: dict[Variable, object], device: torch.device | None) -> None:
        """In the worker, once it has imported `modules` and what its task needs."""
        for variable, value in values.items():
            variable.set(value)
        if (default := torch.device(self.default_device)).type != "cpu":
            is_own_kind = device is not None and device.type == default.type
            torch.set_default_device(device if is_own_kind else default)

    def require_rest(self) -> None:
        """Refuse to go on without what the worker's imports have not set up again."""
        missing = [f"the active {each}" for each in self.modes if each not in _mode_names()]
        missing += (
            f"the script's patch of {each}"
            for each, wanted in self.digests.items()
            if _digest_here(each) != wanted
        )
        if missing:
            raise not_sent(
                f"The other ranks would run without {first_names(missing, most=10)}, which cannot "
                "be sent to another process",
                "Set these up in an imported module, or inside the worker until it returns",
            )


def _modes() -> list[object]:
    function_modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return [*function_modes, *_get_current_dispatch_mode_stack()]


def _mode_names() -> list[str]:
    return [type(each).__name__ for each in _modes() if not isinstance(each, DeviceContext)]


def _digest_here(variable: Variable) -> str | None:
    try:
        return fingerprint(variable.get())
    except (ImportError, AttributeError):
        return "absent"


def _holding_code_of(own: set[str]) -> Iterator[tuple[Variable, object]]:
    """The places in libraries, and in their classes, that hold a function or class from `own`."""
    for name in filter(is_library, list(sys.modules)):
        variables = namespace(sys.modules[name])
        holders: list[tuple[tuple[str, ...], dict[str, object]]] = [((), variables.copy())]
        for key, value in holders[0][1].items():
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                holders.append(((key,), dict(vars(value))))
        for path, members in holders:
            for key, value in members.items():
                if home(value) in own and key != "_":
                    yield Variable(name, (*path, key)), value


def _assigned_by(module: str) -> Iterator[tuple[Variable, object]]:
    """The targets of lines such as ``ImageFile.LOAD_TRUNCATED_IMAGES = True``, as they are now."""
    known = namespace(sys.modules.get(module))
    # IPython keeps its cells in `_ih`.
    cells = known.get("_ih") or ["".join(linecache.getlines(known.get("__file__") or ""))]
    for root, *path, name in (target for cell in cells for target in _targets(cell)):
        holder: object = known.get(root, sys.modules.get(root))
        for step in path:
            holder = _members(holder).get(step)
        if isinstance(holder, type):
            variable = Variable(holder.__module__, (*holder.__qualname__.split("."), name))
        else:
            variable = Variable(namespace(holder).get("__name__", ""), (name,))
        # A property, as torch's switches are, is not among the members.
        if name in _members(holder) and is_library(variable.module):
            with contextlib.suppress(AttributeError):  # The class is local to a function.
                variable.get()  # Raises if it is out of reach.
                yield variable, _members(holder)[name]


def _members(holder: object) -> dict[str, object]:
    return dict(vars(holder)) if issubclass(type(holder), type) else namespace(holder)


@functools.lru_cache(maxsize=4096)
def _targets(source: str) -> list[list[str]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Running it has shown them.
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # A cell that failed, or a file that is no source.
        return []
    targets = []
    imported: dict[str, list[str]] = {}
    for node in nodes:
        match node:
            case ast.Attribute(ctx=ast.Store()):
                targets.append(ast.unparse(node).split("."))
            case ast.Call(func=ast.Name("setattr"), args=[holder, ast.Constant(str(name)), _]):
                targets.append([*ast.unparse(holder).split("."), name])
            case ast.Import(names):
                imported |= {each.asname: [each.name] for each in names if each.asname}
            case ast.ImportFrom(str(module), names, 0):
                imported |= {each.asname or each.name: [module, each.name] for each in names}
    # What a function imports is not among its module's variables.
    return targets + [[*imported[root], *rest] for root, *rest in targets if root in imported]
