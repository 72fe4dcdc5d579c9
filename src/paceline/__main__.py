"""The process of `paceline` and `python -m paceline`."""

import signal


def run() -> None:
    # Before and after the command there is nothing to save, so Ctrl-C just ends the process.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is in a background job
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from paceline.cli.main import main

    main()


if __name__ == "__main__":
    run()
