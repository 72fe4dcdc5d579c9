"""`paceline chat`: a conversation, one line a turn."""

import io
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import takewhile
from threading import Event

from paceline.cli.messages import decode_input, opening
from paceline.cli.options import AsJson, ModelOptions, SamplingOptions, System
from paceline.cli.reply import show_reply
from paceline.cli.terminal import say, write
from paceline.errors import RequestError

_PROMPT = "> "


def chat(
    model: ModelOptions, sampling: SamplingOptions, system: System = None, as_json: AsJson = False
) -> None:
    """Hold a conversation. /clear starts again, and /exit or Ctrl-D leaves."""
    params = sampling.params()
    llm = model.load()
    interactive = sys.stdin.isatty()
    history = opening(system)
    for line in _typed_lines() if interactive else _piped_lines():
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            history = opening(system)
        elif line.strip():
            messages = [*history, {"role": "user", "content": line}]
            try:
                with (
                    closing(llm.stream(messages, params)) as chunks,
                    _catching_interrupt(interactive) as interrupted,
                ):
                    reply = show_reply(
                        takewhile(lambda _: not interrupted.is_set(), chunks), as_json
                    )
            except RequestError as error:
                if not interactive:
                    raise
                say(f"Error: {error} /clear starts a new conversation.")
            else:
                history = [*messages, {"role": "assistant", "content": reply}]


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401 (importing it gives `input` line editing and history)

    if isinstance(sys.stdin, io.TextIOWrapper):  # a stray byte should cost a turn, not the chat
        sys.stdin.reconfigure(errors="surrogateescape")
    say("Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves.")
    try:
        while True:
            if sys.stdout.isatty():
                yield input(_PROMPT)
            else:  # keep the prompt out of redirected replies
                write(_PROMPT, sys.stderr)
                yield input()
    except EOFError:
        say("")


def _piped_lines() -> Iterable[str]:
    return (decode_input(line).rstrip("\r\n") for line in sys.stdin.buffer)


@contextmanager
def _catching_interrupt(enabled: bool) -> Iterator[Event]:
    """Turn the first Ctrl-C into an event, so that the engine stops between two steps."""
    interrupted = Event()
    previous = signal.getsignal(signal.SIGINT)

    def note_interrupt(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)  # a second one leaves the program

    if enabled:
        signal.signal(signal.SIGINT, note_interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
