"""Compiles the grammar on standard input, in a process that may crash. See `compiler.py`."""

import signal
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

SECONDS = 5  # of processor time, so that a busy machine refuses no more than an idle one
_STACK = 4 << 20  # bytes: far less than the real compile gets, so what passes here has room


def _compile(grammar: str) -> None:
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    threading.stack_size(_STACK)
    threading.Thread(target=_compile, args=[sys.stdin.read()]).start()
