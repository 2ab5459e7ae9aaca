"""One interface for running calls on threads, on local processes (joblib) or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from dacli.errors import wrap_errors

type Call[Value] = tuple[Callable[[Any], Value], Any]
"""A function and its argument. A worker receives each function object once, and keeps it with its state."""

LOOKAHEAD_CALLS = 256
"""The minimum number of calls read ahead, so that each worker finds one whose function it has."""


class Workers(Protocol):
    @property
    def count(self) -> int:
        """The number of calls that can run concurrently."""

    def run[Value](self, calls: Iterable[Call[Value]]) -> Iterator[Value]:
        """Yield the value of each call, in any order. A lost worker's calls are retried."""


def serialize_function(function: Callable[..., Any]) -> bytes:
    """Pickle `function`, which may be a lambda or defined in a notebook."""
    import cloudpickle

    with wrap_errors(
        "Cannot pickle the function for the worker processes",
        "Create that object inside the function, or use jobs=1.",
    ):
        return bytes(cloudpickle.dumps(function))
