"""How large and how deep a schema, a grammar or a list of tools may be."""

import json

MAX_CHARACTERS = 1_000_000
MAX_NESTING = 128  # of JSON's objects and arrays


def bounded_json(value: object) -> str:
    """The value as JSON. Raises ValueError if it is none, or is past the limits."""
    level, items = [value], 0
    for _ in range(MAX_NESTING + 1):
        inner: list[object] = []
        for item in level:
            if isinstance(item, dict | list | tuple):
                inner += item.values() if isinstance(item, dict) else item
                check_length(items := items + len(item))  # each takes a character at least
        if not (level := inner):
            break
    else:
        raise ValueError(f"it is nested more than {MAX_NESTING} levels deep")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()  # refuses a lone surrogate
    except (TypeError, ValueError) as error:
        raise ValueError(f"it cannot be written as JSON ({error})") from None
    check_length(len(text))
    return text


def check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise ValueError(f"it is longer than the limit of {MAX_CHARACTERS:,} characters")
