import pytest

from paceline.bench.errors import PeerError
from paceline.bench.peer_stream import Arrival, Chunk, reply_from_stream


def count_words(text):
    return len(text.split())


def delta(seconds, finish_reason=None, **fields):
    choice = {"delta": fields, "finish_reason": finish_reason}
    return Arrival(seconds, Chunk.model_validate({"choices": [choice]}))


def ending(seconds, tokens):
    usage = Chunk.model_validate({"usage": {"completion_tokens": tokens}})
    return [delta(seconds, "stop"), Arrival(seconds + 9, usage)]


# In each, five words and an end token are made at one a second, starting at second 1.
DELIVERIES = {
    "one at a time": [(1, "a"), (2, " b"), (3, " c"), (4, " d"), (5, " e")],
    "several in a chunk": [(1, "a"), (3, " b c"), (5, " d e")],
    "several in the first chunk": [(3, "a b c"), (4, " d"), (5, " e")],
    "first held back": [(2, "a"), (2.00001, " b"), (3, " c"), (4, " d"), (5, " e")],
    "last held back": [(1, "a"), (2, " b"), (6, " c d e")],
}


@pytest.mark.parametrize("pieces", DELIVERIES.values(), ids=DELIVERIES)
def test_the_speed_does_not_depend_on_how_tokens_are_delivered(pieces):
    role = delta(0.1, role="assistant", content="")
    arrivals = [role, *(delta(at, content=text) for at, text in pieces), *ending(6, tokens=6)]
    reply = reply_from_stream(arrivals, count_words)
    assert reply.decode_tokens / reply.decode_seconds == pytest.approx(1, rel=1e-4)
    assert reply.time_to_first_token == pytest.approx(pieces[0][0], rel=1e-4)
    assert (reply.text, reply.tokens) == ("a b c d e", 6)


@pytest.mark.parametrize("pieces", [[], [delta(6, content="a b c d e")]])
def test_a_reply_that_comes_all_at_once_has_no_speed(pieces):
    reply = reply_from_stream([*pieces, *ending(6.0001, tokens=6)], count_words)
    assert (reply.decode_tokens, reply.decode_seconds) == (0, 0)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_starts_the_clock(field):
    arrivals = [delta(1, **{field: "a"}), delta(2, content=" b"), *ending(3, tokens=3)]
    reply = reply_from_stream(arrivals, count_words)
    assert (reply.time_to_first_token, reply.decode_tokens, reply.decode_seconds) == (1, 2, 2)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ([], "without a `finish_reason`"),
        ([delta(2, "stop")], "no `usage`"),
        ([Arrival(2, Chunk(error={"message": "out of memory"}))], "out of memory"),
    ],
)
def test_a_broken_stream_is_refused(rest, message):
    with pytest.raises(PeerError, match=message):
        reply_from_stream([delta(1, content="a"), *rest], count_words)
