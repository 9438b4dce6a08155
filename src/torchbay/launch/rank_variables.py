"""Telling the variables that a module computes from ``RANK`` from those that the script changed."""

import functools
import importlib
import os
import sys
from collections.abc import Mapping, Sequence

from torchbay.launch.child import Child
from torchbay.launch.clusters import RANK_VARIABLES
from torchbay.launch.module_state import Digests, Question
from torchbay.launch.processes import Pool
from torchbay.launch.sources import Finder


def probe(
    script: Mapping[str, str], main: Mapping[str, str], modules: Sequence[str]
) -> list[Digests]:
    """A `module_state.Probe`, given the script's environment and that of rank 0."""
    with Pool({rank: {} for rank in range(3)}) as pool:
        pool.send(functools.partial(_import_afresh, modules, [script, main, main]), is_bare=True)
        pool.wait(lambda: False)
    return pool.results()


def _import_afresh(
    modules: Sequence[str], environments: Sequence[Mapping[str, str]], child: Child
) -> Digests:
    for name in RANK_VARIABLES:
        os.environ.pop(name, None)
        if name in (own := environments[child.rank]):
            os.environ[name] = own[name]
    (finder,) = (each for each in sys.meta_path if isinstance(each, Finder))
    finder.on_import = lambda *_: None  # The script's values must not be set.
    for module in modules:
        importlib.import_module(module)
    return Question.about(modules).digests
