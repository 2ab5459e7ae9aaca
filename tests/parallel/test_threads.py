import threading
import time
from itertools import count

import pytest

from dacli.errors import InputError
from dacli.parallel.threads import ThreadWorkers, map_threads


@pytest.mark.parametrize("jobs", [1, 3])
@pytest.mark.parametrize("item_count", [0, 1, 2, 50])
def test_results_keep_the_order_of_the_items(jobs, item_count):
    def negate_slowly(index):
        time.sleep(0.002 * (index % 3 == 0))
        return -index

    assert list(map_threads(negate_slowly, range(item_count), jobs)) == [-i for i in range(item_count)]


def test_calls_run_concurrently():
    barrier = threading.Barrier(3, timeout=60)
    assert sorted(ThreadWorkers(3).run([(barrier.wait, None)] * 3)) == [0, 1, 2]


@pytest.mark.parametrize(("jobs", "item_count"), [(1, 5), (4, 1)])
def test_one_job_or_one_item_uses_the_calling_thread(jobs, item_count):
    thread_ids = map_threads(lambda _: threading.get_ident(), range(item_count), jobs)
    assert set(thread_ids) == {threading.get_ident()}


def test_items_are_read_a_bounded_distance_ahead_of_the_consumer():
    items = count()
    results = map_threads(str, items, 2)
    assert next(results) == "0"
    time.sleep(0.05)
    assert next(items) == 9
    results.close()


def test_a_returned_exception_is_a_value():
    assert [error.args for error in map_threads(InputError, "ab", 2)] == [("a",), ("b",)]


def test_an_error_does_not_wait_for_running_calls():
    release, finished = threading.Event(), threading.Event()

    def fail_or_block(index):
        if index == 0:
            raise InputError("Invalid item.")
        release.wait(30)
        finished.set()

    with pytest.raises(InputError, match="Invalid item"):
        list(map_threads(fail_or_block, range(2), 2))
    assert not finished.is_set()
    release.set()
