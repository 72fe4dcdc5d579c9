"""Tiny chat models of each family, which say what a test tells them to if they are allowed."""

import functools

import numpy as np
import tokenizers

from paceline.engine.speculation import FixedChain
from support.engines import load
from support.scripted import TableTarget, driven_by
from support.tiny import CHAT_TEMPLATE, EOS, VOCAB_SIZE, edit_json, make_target

QWEN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_LISTS_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_OPENS_THOUGHT = (
    "{% if enable_thinking is defined %}"
    "{{ '<think>\\n' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)

# What the template mentions; the added tokens that are ordinary; those that are special.
FAMILIES = {
    "hermes": ("<tool_call>", QWEN_TAGS, []),
    "hermes-text": ("<tool_call> </think>", [], []),
    "hermes-special": ("<tool_call>", [], QWEN_TAGS),
    "xml": ("<tool_call><function=f><parameter=x>", QWEN_TAGS, []),
    "llama": ("<|start_header_id|>", [], ["<|python_tag|>"]),
    "muse": ("<atem:invoke", [], ["<|start|>", "<|message|>", "<|eom|>"]),
    "unknown": ("", [], ["[CALL]"]),
}

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["C", "F"]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
HELLO = [{"role": "user", "content": "Hello"}]


def make_family(folder, family, **tokenizer_config):
    mentioned, added, special = FAMILIES[family]
    folder = make_target(folder, num_hidden_layers=1)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(added)
    backend.add_special_tokens(special)
    backend.save(str(folder / "tokenizer.json"))
    template = f"{{# {mentioned} #}}{_LISTS_TOOLS}{CHAT_TEMPLATE}{_OPENS_THOUGHT}"
    edit_json(folder / "tokenizer_config.json", chat_template=template, **tokenizer_config)
    return folder


def family_loader(tmp_path_factory):
    return functools.cache(lambda name: load(make_family(tmp_path_factory.mktemp(name), name)))


class _Speaker(TableTarget):
    def run(self, batch):
        """A long prompt's first chunks ask for no logits."""
        return super().run(batch) if len(batch.outputs) else None


def saying(llm, text, prompt_length, speculator=None):
    """A twin that likes `text` best at each position, then the end token, then what chance says."""
    script = [*(llm.tokenizer.encode(text) if isinstance(text, str) else text), EOS]

    def logits_after(token, position):
        logits = np.random.default_rng([token, position]).normal(size=VOCAB_SIZE)
        logits[[EOS, *b'"}]<\n']] += 2  # so that a reply off the script still ends
        if 0 <= (index := position + 1 - prompt_length) < len(script):
            logits[script[index]] = 30
        return logits

    return driven_by(llm, speculator or FixedChain(), target=_Speaker(llm, logits_after))


def chat_saying(llm, text, params=None, speculator=None, stream=False, **settings):
    """The reply to `HELLO`, or its chunks."""
    arguments = {k: v for k, v in settings.items() if k in ("tools", "enable_thinking")}
    twin = saying(llm, text, len(llm.requests.encode_chat(HELLO, **arguments)), speculator)
    if stream:
        return list(twin.stream(HELLO, params, **settings))
    return twin.chat(HELLO, params, **settings)[0]
