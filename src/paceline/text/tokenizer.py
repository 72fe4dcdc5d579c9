"""Turns text and conversations into token ids, and token ids into text."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from paceline.checkpoint import layout
from paceline.checkpoint.source import Checkpoint
from paceline.errors import CheckpointError, RequestError
from paceline.text.control import ControlGuard, encode
from paceline.text.template import ChatTemplate, check_messages
from paceline.text.tools import Tools, check_tools

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's spelling of one byte
_SURROGATE = re.compile(r"[\ud800-\udfff]")

# Byte-level BPE spells printable bytes as themselves, and these from U+0100 on. The table turns
# such a spelling into Latin-1, and any other into something that is not.
_UNPRINTABLE = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
_AS_LATIN_1 = dict(enumerate([*range(256), *_UNPRINTABLE])) | dict.fromkeys(_UNPRINTABLE, 0xFFFD)


class Tokenizer:
    """A checkpoint's tokenizer.json and chat template.

    Without a tokenizer.json, every token decodes to nothing and text cannot be encoded.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.name = checkpoint, checkpoint.name
        self._config = checkpoint.read_json(layout.TOKENIZER_CONFIG)
        self._special_tokens = _named_tokens(checkpoint.read_json(layout.SPECIAL_TOKENS))
        self._special_tokens |= _named_tokens(self._config)
        self._backend = _load_backend(checkpoint, self._config)
        self._guard = ControlGuard(self._backend)
        self.control_tokens = {i: token.content for i, token in self._guard.tokens.items()}
        self.response_template: Any = self._config.get("response_template")
        decoder = self._backend.decoder
        self._is_byte_level = decoder is not None and decoder.decode(["aĠ"]) == "a "
        self._bytes: dict[int, bytes] = {}
        eos_token = self._special_tokens.get("eos_token")
        self.eos_token_id: int | None = self._backend.token_to_id(eos_token) if eos_token else None

    def encode(self, text: str, start: bool = True) -> list[int]:
        """Encode raw text; with `start`, after any start token that the model expects.

        Raw text is the caller's own template, so control tokens in it are read as such.
        """
        self._check_vocabulary()
        return encode(self._backend, _checked(text), start)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        /,
        tools: Tools | None = None,
        **template_arguments: Any,
    ) -> list[int]:
        """Encode a conversation up to the start of the assistant's reply.

        Control tokens that the messages, tools or arguments spell out stay text.
        """
        self._check_vocabulary()
        check_tools(tools)
        template, guard = self.template_for_tools if tools else self._template, self._guard
        protected = [guard.protect_message(message) for message in check_messages(messages)]
        arguments = guard.protect({**template_arguments, "tools": tools or None})
        return guard.encode(_checked(template.render(protected, arguments)))

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Return the tokens' text. Special tokens are left out, unless `special`."""
        return str(self._backend.decode(list(ids), skip_special_tokens=not special))

    def token_bytes(self, token_id: int) -> bytes:
        """Return what one token adds in the middle of a text, which may be part of a character.

        Special tokens, and ids that only pad the model's vocabulary, add nothing.
        """
        if token_id not in self._bytes:
            self._bytes[token_id] = self._find_bytes(token_id)
        return self._bytes[token_id]

    def vocabulary(self) -> dict[str, int]:
        """Return the id of every token's spelling, added tokens included."""
        return dict(self._backend.get_vocab(with_added_tokens=True))

    def _find_bytes(self, token_id: int) -> bytes:
        spelling: str | None = self._backend.id_to_token(token_id)
        if spelling is None or token_id in self._guard.special:
            return b""
        if self._is_byte_level:
            data = spelling.translate(_AS_LATIN_1).encode("latin-1", "ignore")
            if len(data) == len(spelling):
                return data
        elif byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        # A decoder may strip the space before a text's first token, so read the second of two.
        return self.decode([token_id, token_id])[len(self.decode([token_id])) :].encode()

    def _check_vocabulary(self) -> None:
        if self._backend.get_vocab_size(with_added_tokens=False) == 0:
            raise RequestError(
                f"{self._checkpoint.name} has no {layout.TOKENIZER}, so it cannot read text. "
                "Add that file (transformers' save_pretrained writes it), or give token ids."
            )

    @cached_property
    def template_for_tools(self) -> ChatTemplate:
        text = self._template_text("tool_use")
        return self._template if text in (None, self._template.text) else self._compile(text)

    @cached_property
    def _template(self) -> ChatTemplate:
        """Compiled on first use: raw prompts need no template, not even a valid one."""
        return self._compile(self._template_text("default"))

    def _template_text(self, name: str) -> Any:
        text: Any = self._checkpoint.read_text(layout.CHAT_TEMPLATE)
        text = self._config.get("chat_template") if text is None else text
        if isinstance(text, list):  # several, by name
            named = (t for t in text if isinstance(t, dict) and t.get("name") == name)
            return next(named, {}).get("template")
        return text

    def _compile(self, text: object) -> ChatTemplate:
        if not text or not isinstance(text, str):
            raise RequestError(
                f"{self._checkpoint.name} has no chat template, so it is probably a base model. "
                "Give raw text (--raw, or LLM.generate), or choose an instruction-tuned model."
            )
        return ChatTemplate(text, self._special_tokens, self._checkpoint.name)


def _load_backend(checkpoint: Checkpoint, config: dict[str, Any]) -> tokenizers.Tokenizer:
    text = checkpoint.read_text(layout.TOKENIZER)
    if text is None:
        return tokenizers.Tokenizer(tokenizers.models.BPE())
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        file = checkpoint.folder / layout.TOKENIZER
        raise CheckpointError(f"{file} is damaged ({error}). {layout.fetch_again(file)}") from error
    # Trainers leave these behind in the file, and they would silently change a prompt.
    backend.no_truncation()
    backend.no_padding()
    if config.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast"):
        # transformers 5 gives this class GPT-2's splitting, whatever the file says. For SmolLM2
        # that changes how white space before a digit is merged.
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
            add_prefix_space=bool(config.get("add_prefix_space"))
        )
    return backend


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Collect `bos_token`, `eos_token` and the like, each a string or {"content": string}."""
    spellings = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: value for name, value in spellings.items() if isinstance(value, str)}


def _checked(text: str) -> str:
    if surrogate := _SURROGATE.search(text):
        raise RequestError(
            f"The prompt is not valid Unicode: it holds the lone surrogate "
            f"U+{ord(surrogate[0]):04X}. Convert the text to UTF-8."
        )
    return text
