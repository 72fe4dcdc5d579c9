"""Tools for a chat template that ignores them: everything is written into plain messages."""

import json
from collections.abc import Sequence
from typing import Any

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON between these tags:
<tool_call>
{{"name": <function name>, "arguments": <JSON object>}}
</tool_call>"""


def with_tools_as_text(
    messages: list[dict[str, Any]], tools: Sequence[Any] | None
) -> list[dict[str, Any]]:
    """In the Hermes style, which most instruction-tuned models have met."""
    if not (tools or any(message.get("tool_calls") for message in messages)):
        return messages
    plain: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        role, lines = message["role"], [message["content"]]
        if role == "tool":
            role, lines = "user", ["<tool_response>", *lines, "</tool_response>"]
            if index and messages[index - 1]["role"] == "tool":  # roles may have to alternate
                lines.insert(0, plain.pop()["content"])
        for call in message.get("tool_calls") or ():
            own = {key: call["function"][key] for key in ("name", "arguments")}
            lines += ["<tool_call>", _json(own), "</tool_call>"]
        plain.append({"role": role, "content": "\n".join(filter(None, lines))})
    if tools:
        text = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))
        if plain[0]["role"] == "system":
            text = f"{plain.pop(0)['content']}\n\n{text}"
        plain.insert(0, {"role": "system", "content": text})
    return plain


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
