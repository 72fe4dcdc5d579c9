"""Starts `paceline serve` on a free loopback port, for the scripts that measure it."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import httpx2


@contextmanager
def server(arguments: Sequence[str]) -> Iterator[httpx2.Client]:
    command = [sys.executable, "-m", "paceline", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if found := re.match(r"Serving .* at (\S+)/v1", line):
                    break
            else:
                sys.exit("The server did not start.")
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr]).start()
            with httpx2.Client(base_url=found[1], timeout=600, trust_env=False) as client:
                yield client
        finally:
            process.terminate()
            process.wait()
