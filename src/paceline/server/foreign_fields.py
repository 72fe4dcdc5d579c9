"""Fields of OpenAI's and other servers' that have no effect here.

A field is let through only if it cannot change the answer. An unknown one might, so it is refused.
"""

import difflib
import json
from collections.abc import Collection, Mapping
from typing import Any

from paceline.server.errors import ApiError

# Labels for the caller's own records, and hints about speed.
_HARMLESS = frozenset(
    {
        "id_slot",
        "keep_alive",
        "metadata",
        "prediction",
        "priority",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "return_progress",
        "safety_identifier",
        "service_tier",
        "store",
        "timings_per_token",
        "user",
    }
)

# The value at which each asks for what we do anyway. Many clients send these unasked.
_NEUTRAL: Mapping[str, Any] = {
    "bad_words": [],
    "best_of": 1,
    "continue_final_message": False,
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "echo": False,
    "function_call": "none",
    "functions": [],
    "include_reasoning": True,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "mirostat": 0,
    "modalities": ["text"],
    "repeat_penalty": 1,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "suffix": "",
    "tfs_z": 1,
    "top_a": 0,
    "typical_p": 1,
    "use_beam_search": False,
    "verbosity": "medium",
    "xtc_probability": 0,
}

_REPLACED_BY = {
    "function_call": "tool_choice",
    "functions": "tools",
    "grammar": "structured_outputs",
    "guided_choice": "structured_outputs",
    "guided_grammar": "structured_outputs",
    "guided_json": "structured_outputs",
    "guided_regex": "structured_outputs",
    "json_schema": "response_format",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}


def check_foreign_fields(fields: Mapping[str, Any], known: Collection[str]) -> None:
    for name, value in fields.items():
        if name in known or name in _HARMLESS or (name in _NEUTRAL and value == _NEUTRAL[name]):
            continue
        raise ApiError(
            400,
            f"The field {name[:100]!r} is not supported here, and ignoring it could change the "
            f"answer. {_remedy(name[:100], known)}",
            "unsupported_parameter",
            name,
        )


def _remedy(name: str, known: Collection[str]) -> str:
    if _REPLACED_BY.get(name) in known:
        return f"Use {_REPLACED_BY[name]}."
    if name in _NEUTRAL:
        return f"Leave it out, or set it to {json.dumps(_NEUTRAL[name])}."
    similar = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    return f"Did you mean {similar[0]}?" if similar else "Leave it out."
