"""Rebuilds a model's tokenizer files and generation config from a GGUF file's metadata."""

from typing import Any, NamedTuple

from gguf import TokenType

from paceline.checkpoint.gguf.header import Metadata

Json = dict[str, Any]

_PREFIX = "tokenizer.ggml"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
_CONTRACTION, _BEFORE_WORD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
# A file may name only one end token, where its model's generation config listed several.
_END_SPELLINGS = {
    f"<|{name}|>" for name in ("im_end", "endoftext", "eot_id", "eom_id", "end_of_text", "eot")
}
_SAMPLING = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def _bytes(use_regex: bool) -> Json:
    """With `use_regex`, text is first split as GPT-2 splits it."""
    options = {"add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}
    return {"type": "ByteLevel", **options}


def _split(pattern: str) -> tuple[Json, ...]:
    """White space that the pattern leaves is split alike in every family."""
    regex = {"Regex": rf"{pattern}|\s*[\r\n]+|\s+(?!\S)|\s+"}
    split = {"type": "Split", "pattern": regex, "behavior": "Isolated", "invert": False}
    return split, _bytes(use_regex=False)


def _words(letters: str, digits: str) -> tuple[Json, ...]:
    """The splitting of Llama 3 and Qwen, which differ in what makes a word and a number."""
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return _split(rf"{_CONTRACTION}|{_BEFORE_WORD}[{letters}]+|{digits}|{others}")


def _cased_words() -> tuple[Json, ...]:
    """The splitting of Llama 4 and Muse: a capital may start a word, and a contraction ends it."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    shapes = f"{upper}*{lower}+", f"{upper}+{lower}*"
    words = "|".join(f"{_BEFORE_WORD}{shape}{_CONTRACTION}?" for shape in shapes)
    return _split(words + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*")


class _Splitting(NamedTuple):
    steps: tuple[Json, ...]
    composes: bool = False  # normalizes to NFC
    whole_words: bool = False  # a word that is a token skips the merges
    adds_bos: bool = False  # unless the file says


_LLAMA3 = _Splitting(_words(r"\p{L}", r"\p{N}{1,3}"), whole_words=True, adds_bos=True)
_QWEN2 = _Splitting(_words(r"\p{L}", r"\p{N}"), composes=True)
_SPLITTINGS = {
    "gpt-2": _Splitting((_bytes(use_regex=True),)),
    "smollm": _Splitting(({"type": "Digits", "individual_digits": True}, _bytes(use_regex=True))),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _LLAMA3),
    "llama4": _LLAMA3._replace(steps=_cased_words()),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    "qwen35": _Splitting(_words(r"\p{L}\p{M}", r"\p{N}"), composes=True),
}


class Vocabulary:
    """Construction checks that the tokenizer is of a known kind."""

    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        model = metadata.require(f"{_PREFIX}.model", str)
        self.splitting = None  # SentencePiece merges across words
        if model == "gpt2":
            name = metadata.get(f"{_PREFIX}.pre", str)
            if name not in _SPLITTINGS:
                known = f" (these are: {', '.join(_SPLITTINGS)})"
                raise metadata.unsupported(f"the pre-tokenizer {name!r:.60}", known)
            self.splitting = _SPLITTINGS[name]
        elif model != "llama":
            raise metadata.unsupported(f"the tokenizer {model!r:.60}", " (these are: gpt2, llama)")
        self.tokens = metadata.array(f"{_PREFIX}.tokens", str)
        self.types = self._per_token("token_type", int)

    def tokenizer(self) -> Json:
        """tokenizer.json"""
        used = len(self.tokens)
        while used and self.types[used - 1] == TokenType.UNUSED:  # these only pad the embedding
            used -= 1
        ids = {token: index for index, token in enumerate(self.tokens[:used])}
        if len(ids) < used:
            raise self.metadata.damaged("its vocabulary has a token twice")
        special, whole = (TokenType.CONTROL, TokenType.UNKNOWN), TokenType.USER_DEFINED
        plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        added = [
            {"id": index, "content": self.tokens[index], "special": kind in special, **plain}
            for index, kind in enumerate(self.types)
            if kind in special or kind == whole
        ]
        parts = self._byte_level(self.splitting) if self.splitting else self._sentence_piece(ids)
        parts["model"] |= {"type": "BPE", "vocab": ids}
        return {"version": "1.0", "added_tokens": added, "post_processor": self._ends(), **parts}

    def tokenizer_config(self) -> Json:
        """tokenizer_config.json"""
        keys = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        ids = {f"{name}_token": self._id(key) for name, key in keys.items()}
        config = {name: self.tokens[index] for name, index in ids.items() if index is not None}
        return config | {"chat_template": self.metadata.get("tokenizer.chat_template", str)}

    def generation_config(self) -> Json:
        """generation_config.json"""
        ends = {self._id(key) for key in ("eos", "eot", "eom")} | {
            index
            for index, token in enumerate(self.tokens)
            if token in _END_SPELLINGS and self.types[index] == TokenType.CONTROL
        }
        settings: Json = {
            name: value
            for name, (key, kind) in _SAMPLING.items()
            if (value := self.metadata.get(f"general.sampling.{key}", kind)) is not None
        }
        settings["do_sample"] = bool(settings.get("temperature"))
        return settings | {"eos_token_id": sorted(end for end in ends if end is not None)}

    def _byte_level(self, splitting: _Splitting) -> Json:
        only_bytes = self.types.count(TokenType.NORMAL) <= 256  # an empty array is left out
        merges = [] if only_bytes else self.metadata.array(f"{_PREFIX}.merges", str)
        return {
            "normalizer": {"type": "NFC"} if splitting.composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitting.steps},
            "model": {"merges": merges, "ignore_merges": splitting.whole_words},
            "decoder": _bytes(use_regex=False),
        }

    def _sentence_piece(self, ids: dict[str, int]) -> Json:
        """It merges whichever neighbours make the piece of the highest score."""
        scores = self._per_token("scores", float)
        pieces = [index for index, kind in enumerate(self.types) if kind == TokenType.NORMAL]
        merges = [
            (piece[:cut], piece[cut:])
            for piece in (self.tokens[index] for index in sorted(pieces, key=lambda i: -scores[i]))
            for cut in range(1, min(len(piece), 1024))
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        normalizers: list[Json] = [
            {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
        ]
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if self._flag("add_space_prefix", default=True):
            normalizers.append({"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        unknown = self.tokenizer_config().get("unk_token")
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "model": {"merges": merges, "byte_fallback": True, "unk_token": unknown},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _ends(self) -> Json:
        """Puts the start and end tokens, if the model expects them, around raw text."""
        wanted = {
            "bos": self._flag("add_bos_token", not self.splitting or self.splitting.adds_bos),
            "eos": self._flag("add_eos_token", default=False),
        }
        tokens = {
            name: {"id": name, "ids": [index], "tokens": [self.tokens[index]]}
            for name in wanted
            if wanted[name] and (index := self._id(name)) is not None
        }
        template = [
            {"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}}
            for name in ("bos", "A", "eos")
            if name == "A" or name in tokens
        ]
        forms = {"single": template, "pair": template}  # a prompt is never a pair
        return {"type": "TemplateProcessing", "special_tokens": tokens, **forms}

    def _id(self, name: str) -> int | None:
        index = self.metadata.get(f"{_PREFIX}.{name}_token_id", int)
        if index is not None and not 0 <= index < len(self.tokens):
            raise self.metadata.damaged(f"{_PREFIX}.{name}_token_id is {index}, which is no token")
        return index

    def _flag(self, name: str, default: bool) -> bool:
        value = self.metadata.get(f"{_PREFIX}.{name}", bool)
        return default if value is None else value

    def _per_token(self, name: str, kind: type[Any]) -> list[Any]:
        values = self.metadata.array(f"{_PREFIX}.{name}", kind)
        if len(values) != len(self.tokens):
            raise self.metadata.damaged(f"{_PREFIX}.{name} should have one value for each token")
        return values
