"""Listing the plugins that installed packages declare, without importing them."""

from __future__ import annotations

import importlib
import re
from importlib.metadata import EntryPoint, distributions
from typing import NamedTuple

from torchbay.core.messages import describe_error, package_of
from torchbay.errors import MisconfigurationException


class Declaration(NamedTuple):
    """One entry point, with the name and version of its package as the origin."""

    entry_point: EntryPoint
    origin: str
    summary: str
    #: Whether its package also asks torch to import one of its modules at start-up.
    extends_torch: bool


class Plugin(NamedTuple):
    """Every declaration of one name. With more than one, the name is listed but cannot be used."""

    name: str
    declarations: tuple[Declaration, ...]

    @property
    def origin(self) -> str:
        return " and ".join(each.origin for each in self.declarations)

    @property
    def description(self) -> str:
        return self.declarations[0].summary if len(self.declarations) == 1 else ""

    def load(self) -> object:
        if len(self.declarations) > 1:
            raise MisconfigurationException(
                f"The plugin name {self.name!r} is declared by {self.origin}, but only one package "
                "may declare a name. Uninstall all but one of them, or register the one you want "
                "with override=True."
            )
        entry_point = self.declarations[0].entry_point
        try:
            if self.declarations[0].extends_torch:
                # If the module imported torch, torch would load it again, half imported.
                importlib.import_module("torch")
            return entry_point.load()
        except (Exception, SystemExit) as error:
            raise MisconfigurationException(
                f"The plugin {self.name!r} of {self.origin} failed to import "
                f"{entry_point.value}: {describe_error(error)}. Repair or uninstall that package."
            ) from error

    def provides(self, factory: object) -> bool:
        module = self.declarations[0].entry_point.value.partition(":")[0].strip()
        return len(self.declarations) == 1 and package_of(factory) == module.partition(".")[0]


def discover(group: str) -> tuple[list[Plugin], list[str]]:
    """A group's plugins, in the order of their names, and a sentence for each package left out."""
    seen: set[str] = set()
    claims: dict[str, list[Declaration]] = {}
    problems = []
    for package in distributions():
        declared = ""
        try:
            declared = package.read_text("entry_points.txt") or ""
            # Parsing every package's entry points would double the cost of `import torchbay`.
            if group not in declared:
                continue
            metadata, entry_points = package.metadata, package.entry_points.select(group=group)
            name, summary = metadata["Name"], (metadata.get_all("Summary") or [""])[0]
            origin = f"{name} {metadata['Version']}"
            key = re.sub(r"[-_.]+", "-", name).lower()
            first = next(iter(distributions(name=name)), package)
        except Exception as error:  # noqa: BLE001 - one bad package must not hide the others
            problems.append(
                f"A package in {package.locate_file('')} is ignored, because its metadata cannot "
                f"be read ({describe_error(error)}). Reinstall it. It declares: {declared!r}"
            )
            continue
        # A package that is on the path twice is imported from the first place only, even if
        # that copy declares no plugin.
        if key not in seen and str(first.locate_file("")) == str(package.locate_file("")):
            seen.add(key)
            for each in entry_points:
                declaration = Declaration(each, origin, summary, "[torch.backends]" in declared)
                claims.setdefault(each.name, []).append(declaration)
    plugins = [
        Plugin(name, tuple(sorted(claims[name], key=lambda each: each.origin)))
        for name in sorted(claims)
    ]
    return plugins, problems
