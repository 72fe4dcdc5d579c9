import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from paceline.bench.records import Reply, Sampling, Setup, Trial
from paceline.bench.result import Result
from paceline.outputs import Description


class MockPeer(ThreadingHTTPServer):
    """An OpenAI-compatible server that repeats the last message, a word at a time."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), EchoHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {"data": [{"id": "echo"}]}
        self.requests = []
        self.authorization = None
        self.stats = None
        self.before_answer = lambda: None
        self.answers_left = float("inf")


class EchoHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        status = 200 if self.path == "/v1/models" else 404
        self.respond(status, "application/json", json.dumps(self.server.models))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.authorization = self.headers["Authorization"]
        self.server.before_answer()
        self.server.answers_left -= 1
        if self.server.answers_left < 0:
            self.respond(503, "text/plain", "overloaded")
            return
        words = request["messages"][-1]["content"].split(" ")
        chunks = [{"choices": [{"delta": {"content": f"{word} "}}]} for word in words]
        finish = {"delta": {}, "finish_reason": "stop", "stats": self.server.stats}
        chunks.append({"choices": [finish]})
        chunks.append({"choices": [], "usage": {"completion_tokens": len(words) + 1}})
        events = [*(json.dumps(chunk, ensure_ascii=False) for chunk in chunks), "[DONE]"]
        self.respond(200, "text/event-stream", "".join(f"data: {event}\n\n" for event in events))

    def respond(self, status, content_type, body):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_peer():
    with MockPeer() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def make_result():
    def make(task="chat", peer="peer", decode_tokens=10, model="tiny"):
        rounds, accepted = (4, [4, 2]) if decode_tokens else (0, [])
        replies = {
            "speculative": [Reply("text", 11, 0.25, decode_tokens, 0.5, rounds, accepted)],
            peer: [Reply("text", 11, 0.5, decode_tokens, 2.0)],
        }
        sampling = Sampling(max_tokens=11, temperature=0.0, seed=0)
        engine = Description(model, "q8_0", "cpu", "cpu", 2, "lookup")
        setup = Setup(model, engine, "Some CPU", sampling, 1, 1, {})
        return Result(setup, planned_trials=2, trials=[Trial(task, 0, 0, replies)])

    return make
