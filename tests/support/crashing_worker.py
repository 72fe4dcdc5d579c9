"""A worker that fails to read its weights, once a file named `crash` lies beside its store."""

import sys
from pathlib import Path

from paceline.loading.worker import main
from paceline.models.weights import Weights
from support.waiting import wait_until


def fail(*_):
    wait_until(Path(sys.argv[-1]).with_name("crash").exists)
    raise OSError("the disk is gone")


Weights.load = fail
main()
