"""What can go wrong in a benchmark."""

from paceline.errors import PacelineError


class BenchError(PacelineError):
    """A benchmark's settings or output files cannot be used."""


class PeerError(BenchError):
    """Another server cannot be reached, or its answer cannot be timed."""
