"""Which mistakes raise or warn when the cases are run, a statement at a time.

``python -m tests.mypy.running FOLDER`` prints their places as JSON.
"""

import ast
import contextlib
import copy
import importlib
import json
import re
import sys
import types
import warnings

import torchbay.strategies
from tests.mypy.checkers import CASES, marked_lines

#: These start a run, which the cases' steps are not written for. It checks no types.
_RUNS = re.compile(r"trainer\.\w+\(|Engine\(\)\.spawn\(")


def first_line(node):
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def lines_of(node):
    return set(range(first_line(node), node.end_lineno + 1))


def statements(tree, marked):
    """Each statement to run. A class with several wrong methods comes once with each."""
    bodies = []
    for node in tree.body:
        wrong = [each for each in getattr(node, "body", ()) if lines_of(each) & marked]
        if isinstance(node, ast.FunctionDef) and wrong:
            bodies += node.body
        elif isinstance(node, ast.ClassDef) and wrong:
            for kept in wrong:
                variant = copy.copy(node)
                variant.body = [each for each in node.body if each is kept or each not in wrong]
                yield variant
        elif not _RUNS.match(ast.unparse(node)):
            yield node
    yield from bodies


def complaints(node, module, registries):
    for registry in registries:
        with contextlib.suppress(KeyError):
            registry.remove("x")  # Every case uses this name.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            exec(compile(ast.Module([node], []), module.__name__, "exec"), vars(module))
        except (torchbay.TorchbayError, AttributeError) as error:
            return [str(error)]
    return [str(each.message) for each in caught]


def caught_in(case, registries):
    marked = {
        line.place[1]
        for line in marked_lines()
        if line.place[0] == f"{case.stem}.py" and line.mark not in "FO"
    }
    tree = ast.parse(case.read_text())
    module = sys.modules[case.stem] = types.ModuleType(case.stem)
    methods = {
        each.lineno: (cls.name, each.name)
        for cls in tree.body
        if isinstance(cls, ast.ClassDef)
        for each in cls.body
        if each.lineno in marked and isinstance(each, ast.FunctionDef)
    }
    for node in statements(tree, marked):
        for said in complaints(node, module, registries):
            own = lines_of(node) & marked - methods.keys()
            named = {line for line, names in methods.items() if all(n in said for n in names)}
            if isinstance(node, ast.ClassDef):  # A method that was left out is not the mistake.
                named &= {each.lineno for each in node.body}
            assert own | named or isinstance(node, ast.ClassDef), f"{case.name}: {said}"
            yield from ((f"{case.stem}.py", line) for line in own | named)


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    shared = [torchbay.registry, torchbay.strategies.registry]
    shared.append(importlib.import_module("good").codecs)
    cases = [case for case in sorted(CASES.glob("*.txt")) if case.stem != "good"]
    print(json.dumps(sorted({place for case in cases for place in caught_in(case, shared)})))
