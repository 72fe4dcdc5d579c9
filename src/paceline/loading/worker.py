"""A rank that rank 0 has started: `python -m paceline.loading.worker`."""

import sys

from paceline.parallel.workers import Worker


def main() -> None:
    worker = Worker(sys.argv[1:])  # it watches rank 0 through the seconds that PyTorch takes
    from paceline.loading.follower import follow
    from paceline.parallel.link import Link, file_store

    follow(Link(worker.rank, file_store(worker.store_file)), worker.leave)


if __name__ == "__main__":
    main()
