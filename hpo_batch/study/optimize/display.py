"""A study's progress, on a terminal or in a notebook."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.text import Text

from hpo_batch.study.optimize.run import Run
from hpo_batch.units import format_bytes

_REDRAW_S = 0.5


@contextmanager
def showing(run: Run, n_trials: int | None) -> Iterator[Callable[[], None]]:
    """Yields a function that draws, if that is due. Call it often."""
    drawn = 0.0
    with _screen() as show:

        def tick() -> None:
            nonlocal drawn
            if show and time.monotonic() - drawn > _REDRAW_S and run.lock.acquire(timeout=_REDRAW_S):
                try:
                    text, drawn = describe(run, n_trials), time.monotonic()
                finally:
                    run.lock.release()
                show(text)

        try:
            yield tick
        finally:
            drawn = 0.0
            tick()


def describe(run: Run, n_trials: int | None) -> str:
    head = [f"Trials: {run.finished}{f' of {n_trials}' if n_trials else ''} done"]
    if len(run.study.directions) == 1:
        with suppress(ValueError):  # none has completed
            best = run.study.best_trial
            head.append(f"best {best.value:.6g} (trial {best.number})")
    rows: dict[str, list[str]] = {}
    for slot in run.slots:
        if trial := slot.trial:
            status = slot.status
            size = f" ({format_bytes(status.reserved_bytes)})" if status.reserved_bytes else ""
            place = status.device or {"starting": "running"}.get(status.state, status.state)
            rows.setdefault(place, []).append(f"trial {trial.frozen.number}{size}")
    if rows and (left_s := _seconds_left(run, n_trials)) is not None:
        head.append(f"about {timedelta(seconds=round(left_s))} left")
    lines = [f"  {place + ':':<10}{', '.join(trials)}" for place, trials in sorted(rows.items())]
    return "\n".join([", ".join(head), *lines])


def _seconds_left(run: Run, n_trials: int | None) -> float | None:
    spent_s = time.monotonic() - run.began
    guesses = [] if run.timeout_s is None else [run.timeout_s - spent_s]
    if n_trials and run.finished:
        done = (run.finished + run.started) / 2  # a running trial is half done, on average
        guesses.append(spent_s * (n_trials - done) / done)
    return max(min(guesses), 0) if guesses else None


@contextmanager
def _screen() -> Iterator[Callable[[str], None] | None]:
    console = Console(stderr=True)
    if console.is_jupyter:
        notebook = sys.modules["IPython"].display
        handle = notebook.display(notebook.Pretty(""), display_id=True)
        yield lambda text: handle.update(notebook.Pretty(text))
    elif console.is_interactive:
        # What is printed meanwhile goes above it. Output that is redirected to a file must stay there.
        with (
            Live(console=console, auto_refresh=False, redirect_stdout=Console().is_terminal) as live,
            _logging_through(console.file, sys.stderr),
        ):
            yield lambda text: live.update(Text(text), refresh=True)
    else:
        yield None


@contextmanager
def _logging_through(terminal: object, redirected: TextIO) -> Iterator[None]:
    """Optuna's log handler has kept the stream from before the display."""
    handlers = [*logging.getLogger().handlers, *logging.getLogger("optuna").handlers]
    with ExitStack() as stack:
        for handler in handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is terminal:
                stack.callback(handler.setStream, handler.setStream(redirected))
        yield
