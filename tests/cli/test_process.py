"""Ctrl-C outside a command, while the process starts and ends."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import atexit, signal, sys
signal.signal(signal.SIGINT, signal.{handler})
def press(*_):
    signal.raise_signal(signal.SIGINT)
def on_import(module):
    sys.addaudithook(lambda event, values: event == "import" and values[0] == module and press())
{moment}
from paceline.__main__ import run
run()
"""


def run_version(moment, handler="default_int_handler"):
    program = PROGRAM.format(moment=moment, handler=handler)
    return subprocess.run(
        [sys.executable, "-c", program, "--version"], capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize("moment", ["on_import('dataclasses')", "atexit.register(press)"])
def test_control_c_ends_the_process_without_a_traceback(moment):
    result = run_version(moment)
    assert (result.returncode, result.stderr) == (-signal.SIGINT, "")


def test_a_background_job_ignores_it():
    result = run_version("on_import('dataclasses')", handler="SIG_IGN")
    assert (result.returncode, result.stdout.split()[0]) == (0, "paceline")
