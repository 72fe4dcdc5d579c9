import json

import pytest

from paceline.text.prompt_file import Prompt, PromptFileError, read_prompts

CONVERSATION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
JSON_LINES = [
    '{"prompt": "Grüße\\nan alle", "task": "chat", "id": 7}',
    json.dumps({"messages": CONVERSATION}),
]
JSON_PROMPTS = [Prompt.from_text("Grüße\nan alle", "chat"), Prompt(CONVERSATION)]
TEXT_LINES = ["{name} is a placeholder", "One\u2028prompt, with a line separator"]
TEXT_PROMPTS = [Prompt.from_text(line) for line in TEXT_LINES]


@pytest.mark.parametrize(
    ("start", "separator", "end"),
    [
        ("", "\n", "\n"),
        ("", "\n", ""),
        ("\ufeff", "\r\n", "\r\n"),
        ("", "\r", "\r"),
        ("\n \n", " \n\t\n", "\n\n"),
    ],
)
@pytest.mark.parametrize(
    ("name", "lines", "expected"),
    [
        ("prompts.jsonl", JSON_LINES, JSON_PROMPTS),
        ("prompts.txt", JSON_LINES, JSON_PROMPTS),
        ("prompts.txt", TEXT_LINES, TEXT_PROMPTS),
    ],
)
def test_ways_of_saving_a_file_read_alike(tmp_path, name, lines, expected, start, separator, end):
    path = tmp_path / name
    path.write_bytes((start + separator.join(lines) + end).encode())
    assert read_prompts(path) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "cut off', "Invalid JSON"),
        ("plain text", "Invalid JSON"),
        ('["a list"]', "a list"),
        ('{"question": "Why?"}', "missing or empty"),
        ('{"prompt": " "}', "missing or empty"),
        ('{"messages": []}', "missing or empty"),
        ('{"prompt": 3}', "prompt is 3"),
        ('{"prompt": "a", "task": ["b"]}', "task is"),
        ('{"messages": [{"role": "user"}]}', r"messages\[0\].content is missing"),
        ('{"messages": [{"role": "User", "content": "a"}]}', "role is 'User'"),
        (json.dumps({"prompt": "a", "messages": CONVERSATION}), "both"),
    ],
)
def test_a_bad_line_is_named_by_its_number_in_the_file(tmp_path, line, cause):
    path = tmp_path / "prompts.jsonl"
    path.write_text(f'{{"prompt": "fine"}}\n\n{line}\n')
    with pytest.raises(PromptFileError, match=f"line 3: .*{cause}") as caught:
        read_prompts(path)
    assert "line 1" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n\r\n", "has no prompts"),
        ("fine\ncafé\n".encode("latin-1"), "line 2: the text is not UTF-8"),
        ("fine\n".encode("utf-16"), "line 1: the text is not UTF-8"),
    ],
)
def test_an_unusable_file_is_refused(tmp_path, content, message):
    path = tmp_path / "prompts.txt"
    path.write_bytes(content)
    with pytest.raises(PromptFileError, match=message):
        read_prompts(path)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(PromptFileError, match="Cannot read the prompt file"):
        read_prompts(tmp_path / "absent.jsonl")
