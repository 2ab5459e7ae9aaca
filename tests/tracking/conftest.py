import pytest

from dacli.tracking.machines import CACHE


@pytest.fixture(autouse=True)
def clear_line_cache():
    """A full cache runs the garbage collector for each new line, which is slow in a test process."""
    CACHE.machines.clear()
