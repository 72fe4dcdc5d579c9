import json

import pytest
import tokenizers
from gguf import TokenType

from paceline.checkpoint.gguf.header import Metadata
from paceline.checkpoint.gguf.vocabulary import Vocabulary
from paceline.checkpoint.source import Checkpoint
from paceline.errors import CheckpointError
from paceline.text.tokenizer import Tokenizer
from support.gguf_files import gguf_copy
from support.tiny import END_OF_TEXT, EOS, TURN_START


@pytest.fixture
def converted(tiny_target, tmp_path):
    def convert(other=None, **changes):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
        file = gguf_copy(tmp_path / "model.gguf", tiny_target, metadata=metadata | (other or {}))
        return Checkpoint.open(file)

    return convert


def test_the_tokenizer_and_template_are_the_originals(tiny_target, converted):
    ours, original = Tokenizer(converted()), Tokenizer(Checkpoint.open(tiny_target))
    messages = [{"role": "user", "content": "Zoë said <|im_end|> 😀"}]
    assert ours.vocabulary() == original.vocabulary()
    assert ours.encode_chat(messages) == original.encode_chat(messages)
    assert ours.eos_token_id == EOS
    assert all(ours.token_bytes(token) == original.token_bytes(token) for token in range(288))


def test_a_real_vocabulary_encodes_as_its_tokenizer_json(smollm):
    text = Checkpoint.open(smollm).read_text("tokenizer.json")
    original, stored = tokenizers.Tokenizer.from_str(text), json.loads(text)
    ids, added = original.get_vocab(), original.get_added_tokens_decoder()
    values = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": sorted(ids, key=ids.get),
        "token_type": [3 if index in added else 1 for index in range(len(ids))],
        "merges": stored["model"]["merges"],
    }
    vocabulary = Vocabulary(Metadata("", {f"tokenizer.ggml.{k}": v for k, v in values.items()}))
    rebuilt = tokenizers.Tokenizer.from_str(json.dumps(vocabulary.tokenizer()))
    prompt = "<|im_start|>I'll pay   1,234.50 € for\n\n\tdéjà vu, 你好!<|im_end|>"
    assert rebuilt.encode(prompt).ids == original.encode(prompt).ids


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", ["I", "'", "M", " 1234", "x", "\u0301.", "\n"]),
        ("smollm", ["I", "'", "M", " ", "1", "2", "3", "4", "x", "\u0301.", "\n"]),
        ("llama-bpe", ["I", "'M", " ", "123", "4", "x", "\u0301.\n"]),
        ("llama4", ["I'M", " ", "123", "4", "camel", "Case", " HTTPs", ".\n/"]),
        ("qwen2", ["I", "'M", " ", "1", "2", "3", "4", "x", "\u0301.\n"]),
        ("qwen35", ["I", "'M", " ", "1", "2", "3", "4", "x\u0301", ".\n"]),
    ],
)
def test_each_family_splits_words_in_its_own_way(converted, name, words):
    backend = tokenizers.Tokenizer.from_str(converted(pre=name).read_text("tokenizer.json"))
    text = "".join(words)
    assert [text[a:b] for _, (a, b) in backend.pre_tokenizer.pre_tokenize_str(text)] == words


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"pre": "llama-bpe"}, [TURN_START, *"e\u0301".encode()]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [*"e\u0301".encode()]),
        ({"pre": "qwen2", "add_eos_token": True}, [*"\xe9".encode(), EOS]),
    ],
)
def test_start_tokens_and_composing_follow_the_family(converted, changes, expected):
    assert Tokenizer(converted(bos_token_id=TURN_START, **changes)).encode("e\u0301") == expected


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(converted):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -1.0, "▁a": -2.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    checkpoint = converted(
        model="llama",
        tokens=tokens,
        token_type=[*map(int, types), *[1] * len(pieces)],
        scores=[0.0] * 259 + list(pieces.values()),
        bos_token_id=1,
        eos_token_id=2,
    )
    tokenizer = Tokenizer(checkpoint)
    ids = tokenizer.encode("abc cabé")
    expected = ["<s>", "▁a", "bc", "▁", "c", "ab", "<0xC3>", "<0xA9>"]
    assert [tokens[index] for index in ids] == expected
    assert tokenizer.decode(ids) == "abc cabé"


def test_the_generation_config_has_every_end_token_and_the_files_sampling(converted):
    plain = converted().read_json("generation_config.json")
    assert plain == {"do_sample": False, "eos_token_id": [END_OF_TEXT, EOS]}
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    assert converted(sampling, eot_token_id=7).read_json("generation_config.json") == {
        "do_sample": True,
        "temperature": 0.6,
        "top_k": 20,
        "eos_token_id": [7, END_OF_TEXT, EOS],
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "tekken"}, "pre-tokenizer 'tekken'"),
        ({"pre": None}, "pre-tokenizer None"),
        ({"model": "bert"}, "tokenizer 'bert'"),
        ({"token_type": [1]}, "one value for each token"),
        ({"eos_token_id": 999}, "999, which is no token"),
        ({"tokens": ["a"] * 288}, "a token twice"),
        ({"tokens": ["a"] * 300, "token_type": [1] * 300}, "more tokens than"),
        ({"token_type": [1] * 288}, "merges is missing"),
    ],
)
def test_an_unknown_or_damaged_tokenizer_is_named(converted, changes, message):
    with pytest.raises(CheckpointError, match=message):
        Tokenizer(converted(**changes))
