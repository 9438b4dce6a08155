"""The report as text and as a web page."""

import re
from html.parser import HTMLParser

from torchbay.testing import CheckResult, Report
from torchbay.testing.report import Cell
from torchbay.testing.report.page import page

MARKUP = '</pre><script>alert("x")</script> & <img src=x>'


def operator(name, kind=None, **fields):
    cells = Cell("float32", "plain", kind in (None, "edge")), Cell("float32", "empty", not kind)
    status = "failed" if kind else "passed"
    fields = {"detail": "so", "reproduction": f"run({name!r})" * bool(kind), **fields}
    return CheckResult(name, status, group="operators", kind=kind, cells=cells, **fields)


REPORT = Report(
    MARKUP,
    (
        CheckResult("availability", "passed", MARKUP),
        operator("abs", fallback=False, device_seconds=0.002, cpu_seconds=0.001),
        operator("neg", fallback=True),
        operator("mm", "edge", blocks=("cnn", "lstm", "forward")),
        operator("topk", "missing", detail=MARKUP, remedy=MARKUP),
        operator("erf", "wrong"),
        operator("tanh", "crash"),
        operator("softmax", "wrong", blocks=("transformer",)),
        operator("elu", "wrong", is_expected_to_fail=True),
    ),
    notes=(MARKUP,),
    readiness={"Transformers": (), "fsdp": ("Stream",)},
)


def test_the_text_opens_with_a_summary_and_ranks_the_work():
    text = str(REPORT)
    assert text.splitlines()[1] == (
        "Operators: 1 the device's own, 1 through a fallback, 1 missing, "
        "5 wrong (1 only on unusual input)."
    )
    order = re.findall(r"^(\w+) failed", text, re.MULTILINE)
    assert order == ["softmax", "erf", "tanh", "topk", "mm", "elu"]
    assert "2.000 ms, CPU 1.000 ms" in text
    assert "is ready for Transformers." in text
    assert "is not ready for fsdp: it lacks Stream." in text


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def values(self, attribute):
        return {each[attribute] for _, each in self.tags if attribute in each}


def test_the_page_keeps_text_as_text_and_loads_nothing():
    parsed = Parsed(page(REPORT))
    assert not {"script", "img", "link"} & {tag for tag, _ in parsed.tags}
    assert parsed.texts.count(MARKUP) == 5


def test_each_failing_cell_leads_to_its_reproduction():
    parsed = Parsed(page(REPORT))
    names = ["mm", "topk", "erf", "tanh", "softmax", "elu"]
    assert parsed.values("href") == {f"#{each}" for each in parsed.values("id")}
    assert parsed.values("id") == {f"failure-{name}" for name in names}
    assert {f"run({name!r})" for name in names} <= {*parsed.texts}
    assert parsed.values("style") == {"width: 30.1%", "width: 0.0%"}
