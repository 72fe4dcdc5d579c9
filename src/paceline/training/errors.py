"""The error of the trainer."""

from paceline.errors import PacelineError


class TrainingError(PacelineError):
    """A training run cannot start, go on or be saved."""
