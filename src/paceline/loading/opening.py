"""The way in: a loader for one device, or the leader of several."""

from paceline.loading.loader import Loader
from paceline.loading.options import Options


def open_loader(options: Options) -> Loader:
    """Under torchrun, it returns on rank 0 alone."""
    if options.tensor_parallel_size == 1:
        return Loader(options)
    from paceline.loading.follower import follow_if_not_first
    from paceline.loading.leader import Leader

    follow_if_not_first(options.tensor_parallel_size)
    return Leader(options)
