"""The markers that frame reasoning and calls, as parsers and grammars both see them.

A marker that is one of the model's control tokens counts only as that token, so that a reply can
still quote it. In marked text it is a lone surrogate, a character that no decoded text holds.
"""

from collections.abc import Iterable, Sequence

from paceline.text.tokenizer import Tokenizer

_FIRST_SIGN = 0xD800
_PROMPT_TAIL = 64  # tokens; more than any template writes to open a reply


class Markers:
    def __init__(self, tokenizer: Tokenizer, spellings: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        ids = {spelling: token for token, spelling in tokenizer.control_tokens.items()}
        tokens = [ids[spelling] for spelling in dict.fromkeys(spellings) if spelling in ids]
        self.signs = {token: chr(_FIRST_SIGN + index) for index, token in enumerate(tokens)}
        self.tokens = {sign: token for token, sign in self.signs.items()}
        self._shown = {ord(sign): self.shown(token) for token, sign in self.signs.items()}
        self._spelled = {ord(s): tokenizer.control_tokens[token] for token, s in self.signs.items()}

    def mark(self, text: str) -> str:
        """The text as it would be if the model wrote it with control tokens."""
        for code, spelling in self._spelled.items():
            text = text.replace(spelling, chr(code))
        return text

    def shown(self, token: int) -> str:
        """What the token adds to a reply's text: nothing, if it is special."""
        return self._tokenizer.token_bytes(token).decode()

    def unmark(self, marked: str) -> str:
        return marked.translate(self._shown)

    def spell(self, marked: str) -> str:
        """With special tokens too."""
        return marked.translate(self._spelled)

    def tail(self, prompt: Sequence[int]) -> str:
        """The end of a prompt, marked."""
        return "".join(
            self.signs.get(token) or self._tokenizer.token_bytes(token).decode(errors="ignore")
            for token in prompt[-_PROMPT_TAIL:]
        )
