"""Compiles grammars for one model's vocabulary, and keeps the latest."""

import functools
import subprocess
import sys
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from paceline.errors import RequestError
from paceline.sampling import trial
from paceline.sampling.grammar import Grammar, summary
from paceline.text.tokenizer import Tokenizer

KEPT_GRAMMARS = 32

# llguidance follows references by recursion, so a long chain of them kills its process.
_STACK = 32 << 20  # bytes; a thread may get only 2 MiB, which a chain of 1,000 rules overflows
_HARMLESS_LENGTH = 8_000  # characters; too few to spell a chain that would overflow that


class GrammarCompiler:
    """Any thread may use it. Making one reads the whole vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._vocab_size, self._end_tokens = vocab_size, end_tokens
        self._tokens = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, end_tokens)))
        self._compiled = functools.lru_cache(KEPT_GRAMMARS)(self._compile_safely)
        self._starting = threading.Lock()

    def start(self, grammar: str) -> Grammar:
        return self._compiled(grammar).fork()

    def _compile_safely(self, grammar: str) -> Grammar:
        if len(grammar) > _HARMLESS_LENGTH:
            _try_apart(grammar)
        with ThreadPoolExecutor(1, "paceline-grammar") as thread:
            with self._starting:  # the size is a setting of the whole process
                usual = threading.stack_size(_STACK)
                try:
                    compiled = thread.submit(self._compile, grammar)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, grammar: str) -> Grammar:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=limits)
        # A warning means that something was ignored.
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise RequestError(
                f"The schema or grammar cannot be enforced: {summary(problem)}. Change that part."
            )
        start = Grammar(matcher, self._vocab_size, self._end_tokens)
        start.fork().allowed(self._end_tokens)  # refuses one that no reply can begin
        return start


def _try_apart(grammar: str) -> None:
    """In a process group of its own, or a Ctrl-C that drains the server would look like a crash."""
    command = [sys.executable, "-P", trial.__file__]
    result = subprocess.run(
        command, input=grammar.encode(), capture_output=True, check=False, process_group=0
    )
    if result.returncode < 0:  # a signal
        raise RequestError(
            f"The schema or grammar is too complex: it takes over {trial.SECONDS} seconds to "
            "compile, or its references run too deep. Simplify it."
        )
    result.check_returncode()


class _Vocabulary:
    """What llguidance asks of a tokenizer. Its bytes are the ones that replies are made of."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        controls = tokenizer.control_tokens
        self._texts = [
            b"" if token in controls or token in end_tokens else tokenizer.token_bytes(token)
            for token in range(size)
        ] + [b""]
        self._bytes = {text[0]: token for token, text in enumerate(self._texts) if len(text) == 1}
        if not self._bytes:
            raise RequestError(f"{tokenizer.name} has no tokenizer, which a grammar needs.")
        self.eos_token_id = size  # no model's: `Grammar` decides how a reply may end
        self.special_token_ids = [token for token, text in enumerate(self._texts) if not text]
        self.tokens = [
            text or controls.get(token, f"<|unused {token}|>").encode()
            for token, text in enumerate(self._texts)
        ]

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this, in the middle of a text."""
        for lead in ("", "\n"):  # SentencePiece puts a space before a text
            tokens = self._tokenizer.encode(lead + text.decode(), start=False)
            first, left = len(tokens), len(text)
            while first and left:
                own = self._texts[min(tokens[first - 1], self.eos_token_id)]
                if not (own and text.endswith(own, 0, left)):
                    break
                first, left = first - 1, left - len(own)
            if not left:
                return tokens[first:]
        return [self._bytes[byte] for byte in text if byte in self._bytes]
