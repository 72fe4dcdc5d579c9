from hypothesis import example, given
from hypothesis import strategies as st

from paceline.checkpoint.source import Checkpoint
from paceline.text.stream import TextStream
from paceline.text.tokenizer import Tokenizer
from support.tiny import EOS, VOCAB_SIZE


def pieces_of(stream, tokens):
    """Push every token and finish, checking that the pieces always add up to the text."""
    pieces = []
    for token in tokens:
        pieces.append(stream.push(token))
        assert "".join(pieces) == stream.text
    pieces.append(stream.finish())
    assert "".join(pieces) == stream.text
    return pieces


def test_a_character_appears_only_when_it_is_whole(byte_tokenizer):
    stream = TextStream(byte_tokenizer, [], [])
    assert pieces_of(stream, "é🙂".encode()) == ["", "é", "", "", "", "🙂", ""]


# SmolLM2 has no token for the first bytes of the highest planes.
@given(text=st.text(st.characters(codec="utf-8", max_codepoint=0x1FFFF)), cut=st.integers(2, 12))
@example(text="a ab ab é🙂 \ufffd", cut=2)
def test_the_reply_continues_the_prompt_wherever_it_is_cut(any_tokenizer, text, cut):
    ids = any_tokenizer.encode("a" + text)
    stream = TextStream(any_tokenizer, ids[:cut], [])
    pieces_of(stream, ids[cut:])
    whole, prompt = any_tokenizer.decode(ids), b"".join(map(any_tokenizer.token_bytes, ids[:cut]))
    assert prompt.decode(errors="ignore").removeprefix(" ") + stream.text == whole


@given(st.lists(st.integers(0, VOCAB_SIZE - 1)))
def test_any_tokens_stream_as_they_decode(byte_tokenizer, tokens):
    stream = TextStream(byte_tokenizer, list(b"prompt"), [])
    assert "".join(pieces_of(stream, tokens)) == byte_tokenizer.decode(tokens)


def test_every_token_of_a_real_vocabulary_streams_as_it_decodes(smollm):
    tokenizer = Tokenizer(Checkpoint.open(smollm))
    for token in tokenizer.vocabulary().values():
        assert tokenizer.token_bytes(token).decode(errors="replace") == tokenizer.decode([token])


def test_half_a_character_that_the_prompt_abandons_stays_out_of_the_reply(byte_tokenizer):
    assert pieces_of(TextStream(byte_tokenizer, [0xF0], []), b"a") == ["a", ""]


def test_invalid_bytes_do_not_pile_up(byte_tokenizer):
    assert pieces_of(TextStream(byte_tokenizer, [], []), [0x80] * 3) == ["\ufffd"] * 3 + [""]


@given(st.text("ab🙂", max_size=12), st.lists(st.text("ab🙂", min_size=1, max_size=4), max_size=3))
@example("aaab", ["aab"])
def test_text_ends_before_the_first_stop_string_to_be_completed(byte_tokenizer, text, stops):
    stream = TextStream(byte_tokenizer, [], stops)
    pieces_of(stream, text.encode())
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert stream.stopped == bool(found)
    assert stream.text == (text[: min(found)[1]] if found else text)


def test_a_stop_string_is_found_at_any_offset_within_and_across_tokens(smollm):
    tokenizer, text = Tokenizer(Checkpoint.open(smollm)), "Streaming words, naturally 🙂."
    for start in range(len(text)):
        for stop in (text[start : start + length] for length in (1, 3, 9)):
            stream = TextStream(tokenizer, [], [stop])
            pieces_of(stream, tokenizer.encode(text))
            assert (stream.stopped, stream.text) == (True, text[: text.find(stop)])


def test_only_a_possible_start_of_a_stop_string_is_held_back(byte_tokenizer):
    stream = TextStream(byte_tokenizer, [], ["END"])
    assert pieces_of(stream, b"aENxE") == ["a", "", "", "ENx", "", "E"]
    assert not stream.stopped


def test_a_stop_string_counts_only_if_it_ends_where_stopping_is_allowed(byte_tokenizer):
    stream = TextStream(byte_tokenizer, [], ["ab", "abxyz"])
    for token in b"ab":
        stream.push(token, may_stop=False)
    stream.push(ord("x"))
    stream.push(ord("a"), may_stop=False)
    assert not stream.stopped
    stream.push(ord("b"))
    assert (stream.stopped, stream.text) == (True, "abx")


def test_the_prompt_and_special_tokens_are_no_part_of_a_stop_string(byte_tokenizer):
    stream = TextStream(byte_tokenizer, list(b"a"), ["ab", "im_end"])
    assert pieces_of(stream, [ord("b"), EOS]) == ["b", "", ""]
    assert not stream.stopped
