"""The three ways in which `paths.py` runs a case. Each is timed from the caller's side."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import psutil
from paths_cases import Case
from server_process import server

_PROMPTS_A_REQUEST = 250  # the server takes at most 256


class Reply(NamedTuple):
    first: float  # the clock at its first token
    last: float
    tokens: int
    rounds: int


class Run(NamedTuple):
    replies: list[Reply]
    peak_bytes: int


Answer = Callable[[Case, bool], Run]  # the flag is whether to speculate


@contextmanager
def python(model: str, quantization: str | None) -> Iterator[Answer]:
    from paceline import LLM, SamplingParams

    llm = LLM(model, quantization=quantization)
    engines = {True: llm}

    def answer(case: Case, speculate: bool) -> Run:
        if speculate not in engines:
            engines[speculate] = llm.without_draft()
        engine, params, started = engines[speculate], SamplingParams(**case.params), now()
        if not case.cached:
            engine.reset_prefix_cache()
        if case.batch:
            completions = engine.generate(case.prompts, params)
        elif len(case.prompts) > 1:
            completions = engine.chat([_chat(prompt) for prompt in case.prompts], params)
        else:
            arrivals = [(now(), chunk) for chunk in engine.stream(_chat(case.prompts[0]), params)]
            end = arrivals[-1][1].completion
            reply = Reply(arrivals[0][0], now(), len(end.token_ids), end.stats.rounds)
            return Run([reply], _take_peak(os.getpid()))
        replies = [_whole(started, c.token_ids, vars(c.stats)) for c in completions]
        return Run(replies, _take_peak(os.getpid()))

    yield answer


@contextmanager
def command(model: str, quantization: str | None) -> Iterator[Answer]:
    """Every reply is a launch, so its first token includes the start-up."""

    def answer(case: Case, speculate: bool) -> Run:
        arguments = [sys.executable, "-m", "paceline", "generate", model, case.prompts[0], "--json"]
        draft = "auto" if speculate else "none"
        arguments += _options(case.params | {"quantization": quantization, "draft": draft})
        with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
            line, last = process.stdout.readline(), now()
            peak = os.wait4(process.pid, 0)[2].ru_maxrss * 1024
        reply = json.loads(line)
        tokens, stats = len(reply["token_ids"]), reply["stats"]
        first = last - (tokens - 1) / (stats["tokens_per_second"] or 1)
        return Run([Reply(first, last, tokens, stats["rounds"])], peak)

    yield answer


@contextmanager
def http(model: str, quantization: str | None) -> Iterator[Answer]:
    with server([model, *_options({"quantization": quantization})]) as client:
        [process], salt = psutil.Process().children(), ""

        def answer(case: Case, speculate: bool) -> Run:
            nonlocal salt
            salt = salt if case.cached else secrets.token_hex()
            body = case.params | {"speculate": speculate, "cache_salt": salt}
            body["return_token_ids"] = True
            if case.batch:
                return Run(list(_batch(client, body, case.prompts)), _take_peak(process.pid))
            if "logprobs" in body:
                body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
            with ThreadPoolExecutor(len(case.prompts)) as threads:
                replies = list(threads.map(partial(_stream, client, body), case.prompts))
            return Run(replies, _take_peak(process.pid))

        yield answer


def now() -> float:
    return time.perf_counter()


def _stream(client: httpx2.Client, body: dict[str, Any], prompt: str) -> Reply:
    body = body | {"messages": _chat(prompt), "stream": True}
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = [(now(), line) for line in response.raise_for_status().iter_lines()]
    events = [(at, json.loads(line[6:])) for at, line in lines if line.startswith("data: {")]
    choices = [(at, event["choices"][0]) for at, event in events]
    times = [at for at, choice in choices for _ in choice["token_ids"]]
    return Reply(times[0], times[-1], len(times), choices[-1][1]["stats"]["rounds"])


def _batch(client: httpx2.Client, body: dict[str, Any], prompts: list[str]) -> Iterator[Reply]:
    for start in range(0, len(prompts), _PROMPTS_A_REQUEST):
        started, some = now(), prompts[start : start + _PROMPTS_A_REQUEST]
        response = client.post("/v1/completions", json=body | {"prompt": some})
        for choice in response.raise_for_status().json()["choices"]:
            yield _whole(started, choice["token_ids"], choice["stats"])


def _whole(started: float, token_ids: list[int], stats: dict[str, Any]) -> Reply:
    """A reply that has just come in one piece. Only the engine saw its first token."""
    return Reply(started + stats["time_to_first_token"], now(), len(token_ids), stats["rounds"])


def _chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def _options(settings: dict[str, Any]) -> Iterator[str]:
    for name, setting in settings.items():
        option = f"--{name.replace('_', '-')}"
        for value in setting if isinstance(setting, list) else [setting]:
            if value is True:
                yield option
            elif value is not None:
                yield f"{option}={value if isinstance(value, str) else json.dumps(value)}"


def _take_peak(pid: int) -> int:
    """The process's largest resident size since the last call. Linux only."""
    kilobytes = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return int(kilobytes) * 1024
