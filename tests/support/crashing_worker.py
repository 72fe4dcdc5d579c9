"""A worker that cannot read its weights."""

from paceline.loading.worker import main
from paceline.models.weights import Weights


def fail(*_):
    raise OSError("the disk is gone")


Weights.load = fail
main()
