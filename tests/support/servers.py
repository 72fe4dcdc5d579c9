"""A real server on a free loopback port, in a thread of the test's own process."""

import json
import threading
from contextlib import contextmanager
from functools import cached_property

import httpx2
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from paceline.engine.speculation import FixedChain
from paceline.server.listener import listen
from paceline.server.server import Server
from paceline.server.settings import Settings
from support.scripted import FunctionDrafter
from support.speakers import saying
from support.waiting import wait_until

MODEL = "tiny"
# The client warns at each call of /v1/completions.
RAW_COMPLETIONS = pytest.mark.filterwarnings("ignore:^deprecated$:DeprecationWarning")


def events_of(text):
    """The JSON of a whole event stream."""
    *events, done, rest = (event for event in text.split("\n\n") if not event.startswith(":"))
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


class Served:
    def __init__(self, llm, server, key):
        self.llm, self.server, self.url, self.key = llm, server, server.url, key
        self.http = httpx2.Client(base_url=self.url, trust_env=False, timeout=60)

    @cached_property
    def client(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.key or "unused",
            max_retries=0,
            http_client=self.http,
        )

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"paceline:{name}" and labels.items() <= sample.labels.items()
        )


@contextmanager
def serving(llm, **settings):
    settings = Settings(**{"model_names": [MODEL], "port": 0, "shutdown_timeout": 0} | settings)
    with listen(settings) as listener:
        server = Server(llm, settings, listener)
        thread = threading.Thread(target=server.serve_until_stopped, daemon=True)
        thread.start()
        served = Served(llm, server, settings.api_key)
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            yield served
        finally:
            served.http.close()
            server.should_exit = True
            thread.join(60)
            assert not thread.is_alive()


class Gate:
    """Lets an engine take a counted number of steps."""

    def __init__(self):
        self.steps, self.is_open, self._permits = 0, False, threading.Semaphore(0)

    def wait(self):
        if not self.is_open:
            self._permits.acquire()
        self.steps += 1

    def allow(self, steps):
        self._permits.release(steps)

    def open(self):
        self.is_open = True
        self._permits.release()


@contextmanager
def gated(llm):
    gate, step = Gate(), llm.engine.step
    llm.engine.step = lambda: (gate.wait(), step())[1]
    try:
        yield gate
    finally:
        gate.open()


def reciting(llm, text, prompt_length, width=3):
    """A twin of `llm` that likes best to say the text and stop, with a draft that knows it."""
    script = dict(enumerate(llm.tokenizer.encode(text), prompt_length))
    drafter = FunctionDrafter(
        lambda node: {script.get(len(node.subject.tokens) + node.depth, 0): 0}
    )
    return saying(llm, text, prompt_length, FixedChain(drafter, width) if width else None)
