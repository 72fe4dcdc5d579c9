import io
from types import SimpleNamespace

import pytest

from paceline.cli.main import main


class Stream(io.TextIOWrapper):
    def __init__(self, data=b"", terminal=False, encoding="utf-8"):
        super().__init__(io.BytesIO(data), encoding=encoding, newline="\n")
        self.terminal = terminal

    def isatty(self):
        return self.terminal

    def written(self):
        self.flush()
        return self.buffer.getvalue().decode()


@pytest.fixture
def paceline():
    """Runs the command in this process, and returns its `status`, `out` and `err`."""

    def run(*arguments, stdin=b"", terminal=False, encoding="utf-8"):
        out, err = (Stream(terminal=terminal, encoding=encoding) for _ in range(2))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.stdin", Stream(stdin, terminal))
            patch.setattr("sys.stdout", out)
            patch.setattr("sys.stderr", err)
            with pytest.raises(SystemExit) as caught:
                main([str(argument) for argument in arguments])
        return SimpleNamespace(status=caught.value.code, out=out.written(), err=err.written())

    return run
