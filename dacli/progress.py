"""Progress of long loops. Silent unless a listener, such as the terminal's progress bars, is installed."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Protocol


class Advance(Protocol):
    def __call__(self, steps: int = 1, status: str = "") -> None: ...


class Listener(Protocol):
    def open_bar(self, description: str, total: int) -> AbstractContextManager[Advance]: ...

    def show_message(self, message: str) -> None: ...


_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
use_listener = _listener.set
"""In a `with` statement: send the progress of its block to a listener, or discard it for None."""


def show_message(message: str) -> None:
    """Show `message` now, without waiting for the report."""
    if listener := _listener.get():
        listener.show_message(message)


def open_progress_bar(description: str, total: int) -> AbstractContextManager[Advance]:
    """Start a bar of `total` steps, and yield the function that advances it."""
    listener = _listener.get()
    return listener.open_bar(description, total) if listener else nullcontext(lambda steps=1, status="": None)


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yield `items`, and advance a bar by one step for each."""
    with open_progress_bar(description, total) as advance:
        for item in items:
            yield item
            advance()
