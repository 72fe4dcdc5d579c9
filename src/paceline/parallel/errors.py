"""What can go wrong between ranks."""

from paceline.errors import PacelineError


class RankError(PacelineError):
    """A rank has stopped, or does not match the others."""


class LinkError(Exception):
    """A message or an exchange did not get through. Rank 0 finds out whose fault that is."""
