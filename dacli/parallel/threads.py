"""Threads, for functions that release the global interpreter lock."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice

from dacli.parallel import Call

_ITEMS_PER_THREAD = 4


@dataclass(frozen=True)
class ThreadWorkers:
    """Workers in this process. A `count` of 1 uses the calling thread."""

    count: int = 1

    def run[Value](self, calls: Iterable[Call[Value]]) -> Iterator[Value]:
        return map_threads(lambda call: call[0](call[1]), calls, self.count)


def map_threads[Item, Value](
    function: Callable[[Item], Value], items: Iterable[Item], jobs: int
) -> Iterator[Value]:
    """Yield `function(item)` for each item in order, computed on `jobs` threads.

    The calling thread reads `items` at most `4 * jobs` ahead of the consumer, which bounds the memory.
    An exception or Ctrl-C does not wait for the running calls.
    """
    stream = iter(items)
    first_items = list(islice(stream, 2 if jobs > 1 else 0))
    if len(first_items) < 2:
        yield from map(function, chain(first_items, stream))
        return
    executor = ThreadPoolExecutor(jobs)
    try:
        values = executor.map(function, chain(first_items, stream), buffersize=_ITEMS_PER_THREAD * jobs)
        first_items.clear()  # They are submitted, and would otherwise stay in memory.
        yield from values
        executor.shutdown()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
