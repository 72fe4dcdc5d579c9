"""Many clients at once, and those that leave, stall or fail."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest

from paceline import SamplingParams
from paceline.server import delivery
from paceline.server.runner import Job, Runner
from support.engines import load
from support.replies import alone, assert_idle, greedy, random_prompts
from support.scripted import driven_by
from support.servers import MODEL, RAW_COMPLETIONS, events_of, wait_until

pytestmark = RAW_COMPLETIONS

LONG = {"max_tokens": 1000, "ignore_eos": True}


def complete(served, prompt="Once", stream=False, **fields):
    fields = {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True} | fields
    return served.client.completions.create(
        model=MODEL, prompt=prompt, stream=stream, extra_body=fields
    )


def unread_request(served, **fields):
    """A connection that has asked for a reply, and has room for very little of it."""
    content = json.dumps({"prompt": "Once"} | fields)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", served.http.base_url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
    connection.sendall(f"{head}\r\n\r\n{content}".encode())
    return closing(connection)


def wait_until_idle(served):
    scheduler = served.llm.engine.scheduler
    wait_until(lambda: not (scheduler.running or scheduler.waiting))
    with served.llm.engine.turns.take():
        assert_idle(served.llm)


def test_crowded_preempted_and_abandoned_replies_never_mix(serve, tiny_target, drafts, plain):
    llm = load(tiny_target, drafts["sibling"], {"num_speculative_tokens": 3}, max_num_seqs=4)
    served = serve(driven_by(llm, llm.engine.speculator, pages=14))
    prompts = random_prompts(*range(10, 50, 5))
    fields = {"max_tokens": 70, "temperature": 1.0, "seed": 2, "ignore_eos": True}
    expected = [reply.token_ids for reply in alone(plain, prompts, SamplingParams(**fields))]

    def listen(index):
        tokens = []
        with complete(served, prompts[index], stream=True, **fields) as chunks:
            for chunk in chunks:
                tokens += chunk.choices[0].token_ids
                if index % 3 == 0:
                    return tokens == expected[index][: len(tokens)]
        return tokens == expected[index]

    with ThreadPoolExecutor(8) as pool:
        batch = pool.submit(complete, served, prompts, **fields)
        assert all(pool.map(listen, range(8)))
    assert [choice.token_ids for choice in batch.result().choices] == expected
    assert served.metric("num_preemptions_total") > 0
    assert listen(1)
    wait_until_idle(served)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages_before_the_next_step(held, stream):
    served, gate = held()
    with unread_request(served, stream=stream, n=2, **LONG):
        gate.allow(2)
        wait_until(lambda: served.llm.engine.counters.steps == 2)
        assert served.metric("num_requests_running") == 2
        assert served.metric("kv_cache_usage_perc") > 0
    wait_until(lambda: served.metric("request_success_total", finished_reason="abort") == 2)
    gate.open()
    wait_until_idle(served)
    assert gate.steps <= 3
    assert served.metric("kv_cache_usage_perc") == 0


def test_a_full_queue_answers_429_until_a_place_is_free(held):
    served, gate = held({"max_num_seqs": 1}, max_queued=1)
    with complete(served, stream=True) as running, complete(served, stream=True) as queued:
        with pytest.raises(openai.RateLimitError) as caught:
            complete(served)
        assert caught.value.response.headers["retry-after"] == "1"
        assert served.http.get("/health").is_success
        queued.close()
        wait_until(lambda: served.metric("request_success_total", finished_reason="abort"))
        with complete(served, stream=True) as admitted:
            gate.open()
            texts = ["".join(c.choices[0].text for c in each) for each in (running, admitted)]
    assert texts[0] == texts[1] != ""
    assert served.metric("http_responses_total", status="429") == 1


def test_a_request_that_is_still_being_tokenized_has_a_place_in_the_queue(
    serve, tiny_target, monkeypatch
):
    served = serve(load(tiny_target, max_num_seqs=1), max_queued=0)
    begun, resume = threading.Event(), threading.Event()

    def encode_slowly(text):
        begun.set()
        resume.wait(60)
        return [1]

    monkeypatch.setattr(served.llm.tokenizer, "encode", encode_slowly)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(complete, served)
        begun.wait(60)
        status = served.http.post("/v1/completions", json={"prompt": [1], "max_tokens": 1})
        resume.set()
    assert status.status_code == 429
    assert slow.result().choices
    assert complete(served).choices


def test_a_client_that_reads_nothing_holds_up_nobody_and_keeps_no_pages(serve, plain):
    served = serve(plain)
    served.server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
    with unread_request(served, stream=True, logprobs=64, max_tokens=200, ignore_eos=True):
        connections = served.server.server_state.connections
        wait_until(lambda: any(each.flow.write_paused for each in list(connections)))
        assert complete(served).usage.completion_tokens == 8
        wait_until_idle(served)


def test_the_first_token_is_sent_at_once_and_a_silent_stream_is_kept_alive(held, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr("paceline.server.runner.FLUSH_SECONDS", float("inf"))
    served, gate = held()
    fields = {"prompt": "Once", "stream": True, "max_tokens": 9, "logit_bias": {"65": 100}}
    with served.http.stream("POST", "/v1/completions", json=fields) as response:
        lines = response.iter_lines()
        assert next(lines) == ": keep-alive"
        gate.allow(1)
        first = next(line for line in lines if line.startswith("data"))
        gate.open()
        events = events_of("\n".join([first, *lines, ""]))
    assert [event["choices"][0]["text"] for event in events] == ["A", "A" * 8]


@pytest.mark.parametrize(("streams", "steps_apart"), [(1, 2), (16, 4), (32, 8)])
def test_the_more_streams_the_fewer_events_each_gets(plain, streams, steps_apart):
    runner, counters, sizes = Runner(plain.engine, 0), plain.engine.counters, []
    jobs = [
        Job([plain.requests.sequence([1], greedy(17, logit_bias={65: 100}))], True, 0.0)
        for _ in range(streams)
    ]
    runner._loop = SimpleNamespace(  # a step takes 1/32 of a second
        time=lambda: counters.steps / 32,
        call_soon_threadsafe=lambda _, outbox: sizes.append(len(outbox[jobs[0]][0].token_ids)),
    )
    for job in jobs:
        runner.submit(job)
    while not jobs[0].sequences[0].finished:
        runner._take_turn()
    assert sizes == [1] + [steps_apart] * (16 // steps_apart)


@pytest.mark.parametrize("part", ["sampler", "pass"])
def test_one_requests_failure_fails_only_that_request(held, plain, monkeypatch, caplog, part):
    served, gate = held()
    engine, poison = served.llm.engine, [66, 6, 6]
    run = engine.target.run

    def fail(*arguments):
        raise RuntimeError(f"a bug with {poison}")

    def run_unless_poisoned(batch):
        for sequence in engine.scheduler.running:
            if sequence.tokens[:3] == poison and sequence.generated == 3:
                if part == "pass":
                    fail()
                sequence.sampler.choose = fail
        return run(batch)

    monkeypatch.setattr(engine.target, "run", run_unless_poisoned)
    fields = {"temperature": 1.0, "seed": 1, "max_tokens": 8, "ignore_eos": True}
    before, bad, after = (complete(served, p, True, **fields) for p in ([1], poison, [2]))
    gate.open()
    with pytest.raises(openai.APIError, match="RuntimeError"):
        list(bad)
    for prompt, chunks in (([1], before), ([2], after)):
        [expected] = plain.generate(prompt, SamplingParams(**fields))
        assert [t for chunk in chunks for t in chunk.choices[0].token_ids] == expected.token_ids
    with pytest.raises(openai.InternalServerError):
        complete(served, poison, **fields)
    assert served.metric("request_success_total", finished_reason="error") == 2
    assert "in fail" in caplog.text
    assert str(poison) not in caplog.text
    assert served.http.get("/health").is_success
    wait_until_idle(served)


def test_health_fails_while_no_step_succeeds(serve, plain, monkeypatch):
    served = serve(plain)
    with monkeypatch.context() as patch:
        patch.setattr(plain.engine.target, "run", lambda batch: 1 / 0)
        for _ in range(3):
            with pytest.raises(openai.InternalServerError):
                complete(served)
        assert served.http.get("/health").status_code == 503
    complete(served)
    assert served.http.get("/health").is_success


def test_health_fails_as_soon_as_a_rank_has_stopped(with_draft, monkeypatch):
    monkeypatch.setattr(type(with_draft.llm.loader), "healthy", False)
    response = with_draft.http.get("/health")
    assert response.status_code == 503
    assert "rank" in response.json()["error"]["message"]


@pytest.mark.parametrize(("timeout", "signals"), [(0, 1), (600, 2)])
def test_a_timeout_or_a_second_signal_ends_a_drain_with_an_error(held, timeout, signals):
    served, _ = held(shutdown_timeout=timeout)
    with complete(served, stream=True) as chunks:
        for _ in range(signals):
            served.server.handle_exit(signal.SIGINT, None)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)


def test_metrics_add_up_to_what_the_replies_reported(serve, tiny_target, drafts):
    served = serve(load(tiny_target, drafts["sibling"], {"num_speculative_tokens": 3}))
    replies = [complete(served, "The same prompt, twice over.", max_tokens=30) for _ in range(2)]
    stats = [reply.choices[0].stats for reply in replies]
    expected = {
        "prompt_tokens_total": 56,
        "generation_tokens_total": 60,
        "prefix_cache_hits_total": 16,
        "spec_decode_num_drafts_total": sum(each["rounds"] for each in stats),
        "spec_decode_num_draft_tokens_total": sum(each["drafted"] for each in stats),
        "spec_decode_num_verified_tokens_per_pos_total": sum(each["drafted"] for each in stats),
        "spec_decode_num_accepted_tokens_total": sum(each["accepted"] for each in stats),
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        "request_generation_tokens_sum": 60,
        "num_requests_waiting": 0,
    }
    assert {name: served.metric(name, model_name=MODEL) for name in expected} == expected
    for position in range(3):
        count = served.metric(
            "spec_decode_num_accepted_tokens_per_pos_total", position=f"{position}"
        )
        assert count == sum(each["accepted_per_position"][position] for each in stats) > 0
    first, whole = (
        served.metric(f"{name}_seconds_sum")
        for name in ("time_to_first_token", "e2e_request_latency")
    )
    assert 0 < first < whole
