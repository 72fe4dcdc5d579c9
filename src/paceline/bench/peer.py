"""Times an OpenAI-compatible server from the client's side."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import httpx2
from pydantic import BaseModel, ValidationError

from paceline.bench.contender import FILTERS_OFF
from paceline.bench.errors import PeerError
from paceline.bench.peer_address import PeerAddress
from paceline.bench.peer_stream import Arrival, Chunk, reply_from_stream
from paceline.bench.records import Reply, Sampling
from paceline.text.prompt_file import Prompt

# A long prompt on a CPU, queued behind others, can take minutes to give its first token.
_TIMEOUT = httpx2.Timeout(600.0, connect=10.0)
_QUOTED_BODY_LENGTH = 300


class _Model(BaseModel):
    id: str


class _ModelList(BaseModel):
    data: list[_Model]


def peer_client(api_key: str | None) -> httpx2.Client:
    # A proxy would be timed with the peer. An idle connection may be closed under a request.
    return httpx2.Client(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=_TIMEOUT,
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=False,
    )


def served_model(client: httpx2.Client, address: PeerAddress) -> str:
    """The model to ask the peer for: the one in its address, or else the only one it serves."""
    if address.model:
        return address.model
    with _blaming(address):
        response = client.get(f"{address.url}/models")
        _check_status(response)
        models = [model.id for model in _ModelList.model_validate_json(response.content).data]
        if len(models) != 1:
            raise PeerError(f"it serves {models}. Choose one with --peer {address.url}#MODEL.")
        return models[0]


@dataclass(frozen=True)
class PeerContender:
    """A server, asked for one streamed chat completion for each prompt."""

    client: httpx2.Client
    address: PeerAddress
    model: str
    count_tokens: Callable[[str], int]

    @property
    def name(self) -> str:
        return self.address.name

    def answer(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Reply]:
        submitted = time.perf_counter()
        with _blaming(self.address), ThreadPoolExecutor(len(prompts)) as pool:
            streams = list(pool.map(lambda p: self._stream(p, sampling, submitted), prompts))
            return [reply_from_stream(arrivals, self.count_tokens) for arrivals in streams]

    def _stream(self, prompt: Prompt, sampling: Sampling, submitted: float) -> list[Arrival]:
        request = {
            "model": self.model,
            "messages": prompt.messages,
            "stream": True,
            "stream_options": {"include_usage": True},
            "cache_prompt": False,  # heeded by llama.cpp and by Paceline's server
            **asdict(sampling),
            **FILTERS_OFF,
        }
        url = f"{self.address.url}/chat/completions"
        with self.client.stream("POST", url, json=request) as response:
            _check_status(response)
            events = [(time.perf_counter(), event.data) for event in httpx2.EventSource(response)]
        # Parsed afterwards, to take as little as possible from a peer on the same cores.
        return [
            Arrival(arrived - submitted, Chunk.model_validate_json(data))
            for arrived, data in events
            if data and data != "[DONE]"
        ]


def _check_status(response: httpx2.Response) -> None:
    if not response.is_success:
        response.read()
        raise PeerError(
            f"it answered {response.status_code} {response.text[:_QUOTED_BODY_LENGTH]!r}. "
            "Check the URL, --peer-api-key and the server's log."
        )


@contextmanager
def _blaming(address: PeerAddress) -> Iterator[None]:
    """Makes any failure one message that names the peer."""
    peer = f"Peer {address.name!r} at {address.url}"
    try:
        yield
    except PeerError as error:
        raise PeerError(f"{peer}: {error}") from error
    except httpx2.HTTPError as error:
        raise PeerError(
            f"{peer}: the request failed ({error}). Check that the server is running there."
        ) from error
    except ValidationError as error:
        raise PeerError(
            f"{peer}: its answer is not in OpenAI's format ({error.errors()[0]['msg']}). "
            "Give the root of an OpenAI-compatible API."
        ) from error
