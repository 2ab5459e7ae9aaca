import numpy as np
import pytest

from dacli.unsupervised.rows import MAX_THREADS, RowStream, map_blocks, transform_rows


@pytest.mark.parametrize("jobs", [1, 3])
@pytest.mark.parametrize("wrap", [np.asarray, lambda values: transform_rows(values, np.copy, 2)])
def test_blocks_are_mapped_in_order(wrap, jobs):
    values = np.arange(202.0).reshape(101, 2)
    blocks = map_blocks(np.negative, wrap(values), "Negating", jobs, block_size=3)
    np.testing.assert_array_equal(np.concatenate(list(blocks)), -values)


def test_a_stream_of_large_blocks_is_read_at_most_one_block_per_thread_ahead():
    starts = []

    def read_rows(start, stop):
        starts.append(start)
        return np.zeros((stop - start, 1))

    for index, _ in enumerate(map_blocks(len, RowStream((40, 10**8), read_rows), "Reading", jobs=16)):
        assert len(starts) <= index + MAX_THREADS
