import pytest

from dacli.parallel.pool import open_workers


@pytest.fixture(autouse=True)
def skip_worker_start_and_plots(monkeypatch):
    """Run a single job in this process, since a new worker spends seconds on importing Xsuite."""

    def open_shared_workers(jobs, cluster, isolated, own_groups):
        return open_workers(jobs, cluster, own_groups=own_groups)

    monkeypatch.setattr("dacli.tasks.tracking.track.open_workers", open_shared_workers)
    monkeypatch.setattr("dacli.runs.runner._write_page", lambda *arguments: None)
