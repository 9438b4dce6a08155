"""The progress bar. It looks at the loop twice a second, so a step pays nothing for it."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping

import attrs

from torchbay.core.messages import package_of


@attrs.frozen
class Status:
    epoch: int
    step: int
    last_step: int | None
    metrics: Mapping[str, float]


_SECONDS_BETWEEN_LOOKS = 0.5
_WIDTH = 24


def progress_bar(look: Callable[[], Status]) -> contextlib.AbstractContextManager[object]:
    """Show a bar on standard error, if that is a terminal or a notebook's cell."""
    # The variable is set where a notebook's rank 0 is a new process, as under XLA.
    if package_of(type(sys.stderr)) == "ipykernel" or os.environ.get("TORCHBAY_NOTEBOOK"):
        return _in_notebook(look)
    return _in_terminal(look) if sys.stderr.isatty() else contextlib.nullcontext()


def _describer(first: Status) -> Callable[[Status], list[str]]:
    """A function that gives the texts that stand before the bar and after it."""
    started = time.monotonic()

    def describe(now: Status) -> list[str]:
        rate = (now.step - first.step) / max(time.monotonic() - started, 1e-9)
        steps = f"{now.step}/{now.last_step}" if now.last_step else str(now.step)
        figures = " ".join(f"{name}={value:.4g}" for name, value in now.metrics.items())
        return [f"epoch {now.epoch}", f"step {steps}, {rate:.1f}/s", figures]

    return describe


@contextlib.contextmanager
def _in_terminal(look: Callable[[], Status]) -> Iterator[None]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    describe = _describer(look())

    def render() -> Table:
        now, row = look(), Table.grid(padding=(0, 1))
        epoch, *rest = map(Text, describe(now))
        row.add_row(epoch, ProgressBar(now.last_step, now.step, width=_WIDTH), *rest)
        return row

    # A redirected standard output stays where the user sent it.
    with Live(
        console=Console(stderr=True),
        get_renderable=render,
        refresh_per_second=1 / _SECONDS_BETWEEN_LOOKS,
        redirect_stdout=sys.stdout.isatty(),
    ):
        yield


@contextlib.contextmanager
def _in_notebook(look: Callable[[], Status]) -> Iterator[None]:
    """One line that rewrites itself. rich would need ipywidgets."""
    describe, is_over, longest = _describer(look()), threading.Event(), 0

    def draw(end: str = "") -> None:
        nonlocal longest
        now = look()
        epoch, *rest = describe(now)
        done = "#" * min(_WIDTH, _WIDTH * now.step // (now.last_step or 1))
        line = " ".join([epoch, *([f"[{done:.<{_WIDTH}}]"] if now.last_step else []), *rest])
        longest = max(longest, len(line))
        print(f"\r{line:<{longest}}", end=end, file=sys.stderr, flush=True)

    def keep_drawing() -> None:
        while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
            draw()

    thread = threading.Thread(target=keep_drawing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        draw("\n")
