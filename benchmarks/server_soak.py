"""1,000 mixed, abandoned and malformed requests from 12 clients. Exits with 1 on any fault.

python benchmarks/server_soak.py MODEL [options of `paceline serve`]

Starve the cache with --kv-cache-memory-bytes, leaving room for a context of 256 tokens.
"""

import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx2
from prometheus_client.parser import text_string_to_metric_families
from server_process import server

REQUESTS, CLIENTS, CASES, PARTS = 1000, 12, 60, 5
WORDS = ["red", "fox", "sea", "why", "sum", "old", "map", "ten"]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
FEATURES = [
    {},
    {"temperature": 0.9, "top_p": 0.9},
    {"temperature": 1.0, "n": 3},
    {"temperature": 0.7, "min_p": 0.1, "repetition_penalty": 1.2},
    {"frequency_penalty": 1.0, "logit_bias": {"101": 3}},
    {"stop": ["e", "."]},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"structured_outputs": {"regex": "[a-z ]{30}"}},
]
MISTAKES = [
    {"temperature": -1},
    {"n": 10**6},
    {"stop": [""]},
    {"best_of": 2},
    {"model": "another"},
    {"logit_bias": {"999999999": 1}},
    {"structured_outputs": {"regex": "("}},
]


class Case(NamedTuple):
    path: str
    fields: dict[str, Any]


def make_case(seed: int) -> Case:
    draw = random.Random(seed)
    text = "Shared opening words. " * draw.randrange(3)
    text += " ".join(draw.choices(WORDS, k=draw.randint(1, 16)))
    fields = {"seed": seed, "max_tokens": draw.randint(1, 96), "return_token_ids": True}
    fields |= draw.choice(FEATURES)
    if draw.random() < 0.5:
        return Case("/v1/completions", fields | {"prompt": text, "logprobs": 2})
    return Case("/v1/chat/completions", fields | {"messages": [{"role": "user", "content": text}]})


def answer(client: httpx2.Client, case: Case, **changes: Any) -> dict[int, list[Any]]:
    """Each choice's tokens, with their log-probabilities where the case asks for them."""
    response = client.post(case.path, json=case.fields | changes).raise_for_status()
    lines = [line.removeprefix("data: ") for line in response.text.split("\n")]
    choices: dict[int, list[Any]] = {}
    for event in (json.loads(line) for line in lines if line.startswith("{")):
        for choice in event["choices"]:
            tokens = choice["token_ids"]
            if choice["logprobs"]:
                tokens = zip(tokens, choice["logprobs"]["token_logprobs"], strict=True)
            choices.setdefault(choice["index"], []).extend(tokens)
    return choices


def abandon(client: httpx2.Client, case: Case, draw: random.Random) -> None:
    if draw.random() < 0.5:
        with client.stream("POST", case.path, json=case.fields | {"stream": True}) as response:
            next(response.raise_for_status().iter_lines())
    else:
        try:
            timeout = httpx2.Timeout(600, read=draw.uniform(0.001, 0.05))
            client.post(case.path, json=case.fields, timeout=timeout).raise_for_status()
        except httpx2.ReadTimeout:
            pass


def one_request(client: httpx2.Client, solo: list[Any], seed: int) -> str:
    draw = random.Random(f"request {seed}")
    case, kind = make_case(index := draw.randrange(CASES)), draw.random()
    if kind < 0.15:
        content = json.dumps(case.fields | draw.choice(MISTAKES))
        if draw.random() < 0.3:
            content = content[: draw.randrange(len(content))]
        status = client.post(case.path, content=content).status_code
        return "refused" if status in (400, 404) else f"FAULT: status {status}"
    if kind < 0.35:
        abandon(client, case, draw)
        return "abandoned"
    same = answer(client, case, stream=draw.random() < 0.5) == solo[index]
    return "same as alone" if same else "FAULT: differs"


def idle_metrics(client: httpx2.Client) -> Counter[str]:
    for _ in range(100):
        totals: Counter[str] = Counter()
        for family in text_string_to_metric_families(client.get("/metrics").text):
            for sample in family.samples:
                failed = sample.labels.get("status", "").startswith("5")
                totals["5xx" if failed else sample.name.removeprefix("paceline:")] += sample.value
        if not totals["num_requests_running"] + totals["num_requests_waiting"]:
            break
        time.sleep(0.1)
    return totals


if __name__ == "__main__":
    outcomes: Counter[str] = Counter()
    with server(sys.argv[1:]) as client, ThreadPoolExecutor(CLIENTS) as pool:
        cases = map(make_case, range(CASES))
        solo = [answer(client, case, speculate=False, cache_prompt=False) for case in cases]
        for part in range(PARTS):
            seeds = range(part, REQUESTS, PARTS)
            outcomes.update(pool.map(lambda seed: one_request(client, solo, seed), seeds))
            totals = idle_metrics(client)
            resident = totals["process_resident_memory_bytes"] / 2**20
            print(f"after {outcomes.total()} requests: {resident:.1f} MiB resident")
    print(dict(outcomes))
    shown = ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens")
    print(*(f"{name} {totals[f'{name}_total']:.0f};" for name in shown), end=" ")
    print(f"5xx {totals['5xx']:.0f}; share of pages still held {totals['kv_cache_usage_perc']}")
    faults = any(outcome.startswith("FAULT") for outcome in outcomes)
    sys.exit(bool(faults or totals["5xx"] or totals["kv_cache_usage_perc"]))
