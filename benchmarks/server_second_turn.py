"""Time to first token of a second turn after 2,000 tokens, from the prefix cache and without it.

python benchmarks/server_second_turn.py MODEL [options of `paceline serve`]
"""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import httpx2
from server_process import server

HISTORY, REPLY, REPEATS = 2000, 48, 3
CHAT = "/v1/chat/completions"


def first_turn(client: httpx2.Client, repeat: int) -> list[dict[str, Any]]:
    text = f"Copy {repeat}.\n" + (Path(__file__).parents[1] / "LICENSE").read_text()
    tokens = client.post("/tokenize", json={"prompt": text}).json()["tokens"][: HISTORY - REPLY]
    text = client.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    messages = [{"role": "user", "content": f"{text}\n\nSummarize this licence."}]
    reply = client.post(CHAT, json={"messages": messages, "max_tokens": REPLY}).json()
    return [*messages, reply["choices"][0]["message"]]


def time_to_first_token(client: httpx2.Client, **fields: Any) -> float:
    started = time.perf_counter()
    reply = client.post(CHAT, json=fields | {"max_tokens": 1}).json()
    seconds, usage = time.perf_counter() - started, reply["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    print(f"{cached} of {usage['prompt_tokens']} tokens cached: {seconds * 1e3:.0f} ms")
    return seconds


if __name__ == "__main__":
    warm, cold = [], []
    with server(sys.argv[1:]) as client:
        for repeat in range(REPEATS):
            question = {"role": "user", "content": "May I sell a program that uses it?"}
            messages = [*first_turn(client, repeat), question]
            warm.append(time_to_first_token(client, messages=messages))
            cold.append(time_to_first_token(client, messages=messages, cache_prompt=False))
    print(f"cached over uncached: {statistics.median(warm) / statistics.median(cold):.3f}")
