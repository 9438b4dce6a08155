"""The report as one web page, which has no script and loads nothing."""

import importlib.resources
import math
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, tostring

from torchbay.testing.report import (
    CheckResult,
    Report,
    label,
    operator_summary,
    readiness,
    times,
    verdict,
    work_plan,
)
from torchbay.testing.samples import VARIANTS

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def page(report: Report) -> str:
    """It is built as a tree, so that whatever a backend says is escaped."""
    style = importlib.resources.files(__package__).joinpath("page.css").read_text("utf-8")
    head = _tag(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", f"torchbay check {report.backend}"),
        _tag("style", style),
    )
    operators = [each for each in report.results if each.cells]
    body = _tag(
        "body",
        _tag("h1", verdict(report), css="passed" if report.passed else "failed"),
        *(_tag("p", each, css="summary") for each in operator_summary(report)),
        _tag("ul", *(_tag("li", each) for each in (*report.notes, *readiness(report)))),
        *_plan(report),
        *_grid(operators),
        *_chart(operators),
        _tag("h2", "All checks"),
        _table(["Check", "Status", "Seconds", "Detail"], map(_row, report.results)),
    )
    document = _tag("html", head, body, lang="en")
    return f"<!DOCTYPE html>\n{tostring(document, encoding='unicode', method='html')}\n"


def _plan(report: Report) -> Iterator[Element]:
    for heading, failures in work_plan(report):
        yield _tag("h2", heading)
        for each in failures:
            blocks = f" blocks {', '.join(each.blocks)}" if each.blocks else ""
            yield _tag(
                "details",
                _tag("summary", _tag("b", each.name), _tag("i", blocks), _tag("span", each.detail)),
                # A browser opens the details when a link leads to something inside.
                _tag("p", each.remedy, id=f"failure-{each.name}"),
                _tag("pre", each.reproduction),
            )


def _grid(operators: Sequence[CheckResult]) -> Iterator[Element]:
    tried = {(cell.dtype, cell.variant) for each in operators for cell in each.cells}
    if not tried:
        return
    dtypes = sorted({dtype for dtype, _ in tried}, key=lambda each: (each != "float32", each))
    variants = {dtype: [each for each in VARIANTS if (dtype, each) in tried] for dtype in dtypes}
    columns = [(dtype, variant) for dtype in dtypes for variant in variants[dtype]]
    types = (_tag("th", each, colspan=str(len(variants[each]))) for each in dtypes)
    names = (_tag("th", _tag("span", variant)) for _, variant in columns)
    head = _tag("thead", _tag("tr", _tag("th"), *types), _tag("tr", _tag("th"), *names))
    rows = (
        _tag("tr", _tag("th", each.name), *(_cell(each, *column) for column in columns))
        for each in sorted(operators, key=lambda each: each.status == "passed")
    )
    yield _tag("h2", "Operators by type and variant")
    yield _tag(
        "p",
        _tag("span", "✓ right", css="key own"),
        _tag("span", "~ right, through a fallback", css="key fallback"),
        _tag("span", "✗ fails: click for the reproduction", css="key bad"),
        _tag("span", "? uses an operator that fails", css="key unjudged"),
    )
    yield _tag("table", head, _tag("tbody", *rows), css="grid")


def _cell(result: CheckResult, dtype: str, variant: str) -> Element:
    found = [each for each in result.cells if (each.dtype, each.variant) == (dtype, variant)]
    title = f"{result.name}, {dtype}, {variant}"
    if not found:
        return _tag("td")
    if found[0].passed:
        mark, css = ("~", "fallback") if result.fallback else ("✓", "own")
        return _tag("td", mark, css=css, title=title)
    if result.status != "failed":
        return _tag("td", "?", css="unjudged", title=result.detail)
    return _tag("td", _tag("a", "✗", href=f"#failure-{result.name}"), css="bad", title=title)


def _chart(operators: Sequence[CheckResult]) -> Iterator[Element]:
    timed = [
        (each, each.device_seconds, each.cpu_seconds)
        for each in operators
        if each.device_seconds and each.cpu_seconds
    ]
    if not timed:
        return
    every = [seconds for _, *pair in timed for seconds in pair]
    low, high = math.floor(math.log10(min(every))), math.floor(math.log10(max(every))) + 1

    def bar(seconds: float, css: str) -> Element:
        share = (math.log10(seconds) - low) / (high - low)
        return _tag("div", css=f"bar {css}", style=f"width: {share:.1%}")

    rows: Iterator[list[str | Element]] = (
        [result.name, _tag("div", bar(device, "device"), bar(cpu, "cpu")), times(result)]
        for result, device, cpu in sorted(timed, key=lambda each: each[2] / each[1])
    )
    yield _tag("h2", "Time on a large input")
    yield _tag(
        "p",
        _tag("span", "the device", css="key device"),
        _tag("span", "the CPU", css="key cpu"),
        _tag("span", "Those that lag the CPU most come first."),
    )
    scale = f"From {10.0**low * 1e3:g} to {10.0**high * 1e3:g} ms, on a logarithmic scale"
    yield _table(["Operator", scale, "Time"], rows, css="chart")


def _row(result: CheckResult) -> list[str | Element]:
    status = _tag("span", label(result), css=label(result))
    return [result.name, status, f"{result.seconds:.2f}", result.detail]


def _table(
    headings: Sequence[str], rows: Iterable[Sequence[str | Element]], css: str = ""
) -> Element:
    head = _tag("tr", *(_tag("th", each) for each in headings))
    body = (_tag("tr", *(_tag("td", each) for each in row)) for row in rows)
    return _tag("table", head, *body, css=css)


def _tag(name: str, *content: str | Element, css: str = "", **attributes: str) -> Element:
    """Its text comes before its children."""
    element = Element(name, attributes | ({"class": css} if css else {}))
    element.text = "".join(each for each in content if isinstance(each, str))
    element.extend([each for each in content if isinstance(each, Element)])
    return element
