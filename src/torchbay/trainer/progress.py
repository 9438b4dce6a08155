"""The progress bar. It looks at the loop twice a second, so a step pays nothing for it."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from torchbay.core.messages import package_of

_SECONDS_BETWEEN_LOOKS = 0.5
_WIDTH = 24


def progress_bar(
    look: Callable[[], tuple[int, int, Mapping[str, float]]], last_step: int | None
) -> contextlib.AbstractContextManager[object]:
    """Show the epoch, the step and the metrics, if standard error is a terminal or a notebook."""
    started, (_, first_step, _) = time.monotonic(), look()

    def line() -> str:
        epoch, step, metrics = look()
        rate, steps = (step - first_step) / max(time.monotonic() - started, 1e-9), f"step {step}"
        if last_step:
            done = "#" * min(_WIDTH, _WIDTH * step // last_step)
            steps = f"[{done:.<{_WIDTH}}] {steps}/{last_step}"
        figures = " ".join(f"{name}={value:.4g}" for name, value in metrics.items())
        return f"epoch {epoch} {steps}, {rate:.1f}/s {figures}"

    # The variable is set where a notebook's rank 0 is a new process, as under XLA.
    if package_of(type(sys.stderr)) == "ipykernel" or os.environ.get("TORCHBAY_NOTEBOOK"):
        return _in_notebook(line)
    if not sys.stderr.isatty():
        return contextlib.nullcontext()
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    return Live(
        console=Console(stderr=True),
        get_renderable=lambda: Text(line()),
        refresh_per_second=1 / _SECONDS_BETWEEN_LOOKS,
        redirect_stdout=sys.stdout.isatty(),  # A redirected one stays where the user sent it.
    )


@contextlib.contextmanager
def _in_notebook(line: Callable[[], str]) -> Iterator[None]:
    """One line that rewrites itself. rich would need ipywidgets."""
    is_over = threading.Event()

    def keep_drawing() -> None:
        text, is_last = "", False
        while not is_last:
            is_last = is_over.wait(_SECONDS_BETWEEN_LOOKS)
            text = line().ljust(len(text))
            print(f"\r{text}", end="\n" if is_last else "", file=sys.stderr, flush=True)

    thread = threading.Thread(target=keep_drawing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
