"""A command in a real process, stopped while it cannot run Python code."""

import json
import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the supervising process")

# `sum` over a range is one C call that never looks at signals, like a long fit.
BLOCKED_SCRIPT = """
import dataclasses, os
from dacli.__main__ import main
from dacli.tasks.simulate import bpm

def block_in_c(*_):
    print(os.getpid(), flush=True)
    sum(range(10**14))

bpm.TASK = dataclasses.replace(bpm.TASK, run=block_in_c)
main()
"""
SLOW_IMPORT_SCRIPT = """
import sys, time
from dacli.__main__ import main

class SlowImport:
    def find_spec(self, name, *_):
        if name == "typer":
            try:
                print(0, flush=True)
                time.sleep(60)
            except KeyboardInterrupt:
                raise ImportError("as C extensions report it")

sys.meta_path.insert(0, SlowImport())
main()
"""


def run_and_stop(script, directory, stop):
    """Return the exit status and standard error, after `stop(process, child_pid)`."""
    with subprocess.Popen(
        [sys.executable, "-c", script, "simulate", "bpm", "--out", "run"],
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            stop(process, int(process.stdout.readline()))
            stderr = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert "Traceback" not in stderr
    return process.returncode, stderr


@pytest.mark.parametrize(
    ("stop", "status", "run_status"),
    [
        (lambda process, child: process.terminate(), 130, "interrupted"),
        (lambda process, child: os.kill(child, signal.SIGKILL), 137, "failed"),
    ],
)
def test_a_run_that_is_blocked_or_killed_records_its_status(tmp_path, stop, status, run_status):
    assert run_and_stop(BLOCKED_SCRIPT, tmp_path, stop)[0] == status
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == run_status
    assert {file.name for file in (tmp_path / "run").iterdir()} == {"summary.json", "config.yaml"}


def test_ctrl_c_during_start_up_prints_no_traceback(tmp_path):
    outcome = run_and_stop(
        SLOW_IMPORT_SCRIPT, tmp_path, lambda process, _: process.send_signal(signal.SIGINT)
    )
    assert outcome == (130, "Interrupted.\n")
