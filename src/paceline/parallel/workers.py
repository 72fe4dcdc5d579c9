"""The processes that rank 0 starts for the other ranks, when torchrun has not.

They run a module by name, so the user's own script is never run again. They meet through a file in
a private folder, which takes no port.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from paceline.parallel.errors import RankError
from paceline.parallel.rank import Rank

_LOOK_SECONDS = 0.5
_DYING_SECONDS = 3  # on a busy machine a process's sockets close well before it has ended


class Workers:
    def __init__(self, module: str, size: int) -> None:
        self.store_file = Path(tempfile.mkdtemp(prefix="paceline-ranks-"), "store")
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        # They find modules where this process does, and nowhere else (-P).
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        try:
            for number in range(1, size):
                arguments = map(str, (number, size, os.getpid(), self.store_file))
                self.processes[number] = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for rank 0 alone
                )
        except BaseException:
            self.end()
            raise

    def check(self) -> None:
        for number, process in self.processes.items():
            if process.poll() is not None:
                raise RankError(f"Rank {number} {self.fate(number)} as it started.")

    def fate(self, number: int) -> str:
        """Of one whose connections have closed."""
        with suppress(subprocess.TimeoutExpired):
            status = self.processes[number].wait(_DYING_SECONDS)
            if status < 0:
                return f"was killed by signal {-status}{', perhaps for memory' * (status == -9)}"
            return f"exited with status {status}"
        return "stopped answering"

    def kill(self) -> None:
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.wait()

    def end(self) -> None:
        """Only once nobody will look in the store, which waits five minutes for a missing file."""
        self.kill()
        shutil.rmtree(self.store_file.parent, ignore_errors=True)


class Worker:
    """The same, from the inside. It imports nothing heavy, and so can watch from the start."""

    def __init__(self, arguments: list[str]) -> None:
        number, size, self._parent = map(int, arguments[:3])
        self.rank, self.store_file = Rank(number, size, number, size), Path(arguments[3])
        threading.Thread(target=self._watch_parent, daemon=True).start()

    def leave(self, status: int) -> None:
        """Rank 0 kills a worker that it has done with, so it is gone: tidy up for it."""
        shutil.rmtree(self.store_file.parent, ignore_errors=True)
        os._exit(status)

    def _watch_parent(self) -> None:
        """A lifeline is not there until all have met, and a fork of rank 0 would keep it open."""
        while os.getppid() == self._parent:
            time.sleep(_LOOK_SECONDS)
        self.leave(1)
