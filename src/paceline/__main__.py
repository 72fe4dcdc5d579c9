"""The process of `paceline` and `python -m paceline`."""

import gc
import signal


def run() -> None:
    # Before and after the command there is nothing to save, so Ctrl-C just ends the process.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is in a background job
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from paceline.cli.main import main

    try:
        main()
    finally:
        gc.freeze()  # or leaving would wait for several collections of PyTorch's objects


if __name__ == "__main__":
    run()
