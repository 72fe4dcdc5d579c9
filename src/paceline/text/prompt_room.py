"""Finds a prompt that is too long before any time is spent on those ahead of it."""

from collections.abc import Iterable, Sized

from paceline.errors import RequestError


def check_room(encoded: Iterable[Sized], context: int) -> None:
    for number, tokens in enumerate(encoded, start=1):
        if len(tokens) >= context:
            raise RequestError(
                f"Prompt {number} of those chosen has {len(tokens)} tokens, which leaves no room "
                f"for a reply in a context of {context}. Shorten it, or raise --max-model-len."
            )
