import threading

import pytest

from paceline.bench.errors import PeerError
from paceline.bench.peer import PeerContender, peer_client, served_model
from paceline.bench.peer_address import PeerAddress
from paceline.bench.records import Sampling
from paceline.text.prompt_file import Prompt

SAMPLING = Sampling(max_tokens=9, temperature=0.7, seed=3)


@pytest.fixture
def peer(mock_peer):
    with peer_client("key") as client:
        address = PeerAddress("mock", f"{mock_peer.url}/v1")
        yield PeerContender(client, address, "echo", count_tokens=lambda text: len(text.split()))


def test_a_peer_gets_our_settings_and_is_counted_by_its_usage(mock_peer, peer):
    prompt = Prompt.from_text("één\u2028twee drie")
    [reply] = peer.answer([prompt], SAMPLING)
    assert (reply.text, reply.tokens) == ("één\u2028twee drie ", 3)
    assert mock_peer.authorization == "Bearer key"
    [request] = mock_peer.requests
    expected = {"max_tokens": 9, "temperature": 0.7, "seed": 3, "top_p": 1, "top_k": 0, "min_p": 0}
    assert request.items() >= {**expected, "model": "echo", "messages": prompt.messages}.items()


def test_streams_are_open_at_once_and_keep_their_order(mock_peer, peer):
    mock_peer.before_answer = threading.Barrier(3, timeout=60).wait
    replies = peer.answer([Prompt.from_text(word) for word in "abc"], SAMPLING)
    assert [reply.text for reply in replies] == ["a ", "b ", "c "]


def test_a_refusal_names_the_peer_and_quotes_it(mock_peer, peer):
    mock_peer.answers_left = 0
    with pytest.raises(PeerError, match=r"Peer 'mock'.*503 'overloaded'"):
        peer.answer([Prompt.from_text("a")], SAMPLING)


def test_a_dropped_connection_is_one_message(mock_peer, peer):
    mock_peer.finish_request = lambda *_: None
    with pytest.raises(PeerError, match="Check that the server is running"):
        served_model(peer.client, peer.address)


def test_the_model_is_the_only_one_served_or_the_one_named(mock_peer, peer):
    assert served_model(peer.client, peer.address) == "echo"
    mock_peer.models = {"data": [{"id": "a"}, {"id": "b"}]}
    with pytest.raises(PeerError, match=r"\['a', 'b'\].*#MODEL"):
        served_model(peer.client, peer.address)
    assert served_model(peer.client, PeerAddress("mock", peer.address.url, "b")) == "b"


def test_another_kind_of_server_is_refused(mock_peer, peer):
    mock_peer.models = {"hello": "world"}
    with pytest.raises(PeerError, match="not in OpenAI's format"):
        served_model(peer.client, peer.address)
