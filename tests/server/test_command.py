"""`paceline serve` itself, and `paceline bench`'s client against it."""

import os
import re
import signal
import socket
import subprocess
import sys

import httpx2
import pytest

from paceline.bench.peer import PeerContender, peer_client, served_model
from paceline.bench.peer_address import parse_peers
from paceline.bench.records import Sampling
from paceline.cli.main import main
from paceline.text.prompt_file import Prompt
from support.servers import events_of


def test_sigterm_finishes_the_open_replies_and_exits_cleanly(tiny_target):
    command = [sys.executable, "-m", "paceline", "serve", tiny_target, "--port", "0"]
    command += ["--device", "cpu", "--threads", "1", "--max-model-len", "1024"]
    command += ["--shutdown-timeout", "600"]
    environment = os.environ | {"PACELINE_API_KEY": "key"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving"))
            url = re.search(r"http://127\.0\.0\.1:\d+", line)[0]
            with httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
                assert http.get("/v1/models").status_code == 401
                http.headers["Authorization"] = "Bearer key"
                fields = {"model": str(tiny_target), "prompt": "my diary", "ignore_eos": True}
                with http.stream(
                    "POST", "/v1/completions", json=fields | {"stream": True}
                ) as open_:
                    process.send_signal(signal.SIGTERM)
                    events = events_of(open_.read().decode())
            assert events[-1]["choices"][0]["finish_reason"] == "length"
            assert process.wait(60) == 0
            assert not re.search("Traceback|diary", process.stderr.read())
        finally:
            process.kill()


def test_a_port_in_use_is_one_message_before_any_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as caught:
        main(["serve", "/no/such/model", "--port", str(taken.getsockname()[1])])
    assert caught.value.code == 2
    assert re.fullmatch(r"Error: Cannot listen .* in use.*--port.*\n", capsys.readouterr().err)


def test_the_benchmark_can_time_this_server_with_several_streams(with_draft):
    [address] = parse_peers([with_draft.url], ())
    prompts = [Prompt([{"role": "user", "content": f"Hello {i}"}], "chat") for i in range(4)]
    with peer_client(None) as client:
        peer = PeerContender(client, address, served_model(client, address), len)
        replies = peer.answer(prompts, Sampling(12, 0.0, 0))
    for prompt, reply in zip(prompts, replies, strict=True):
        fields = {"messages": prompt.messages, "max_tokens": 12}
        whole = with_draft.http.post("/v1/chat/completions", json=fields).json()
        assert reply.text == whole["choices"][0]["message"]["content"]
        assert reply.tokens == whole["usage"]["completion_tokens"]
