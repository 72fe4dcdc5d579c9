"""Decoding speed under a grammar, against the same prompts with none.

    python benchmarks/structured.py MODEL FORMAT DRAFT...

A schema changes the text, and so how well it is guessed. "Any text" is a grammar that changes
nothing, and shows what the checking alone costs.
"""

import sys

from paceline import LLM, Completion, SamplingParams, machine

SCHEMA = {
    "type": "object",
    "properties": {
        "full_name": {"type": "string"},
        "year_of_birth": {"type": "integer"},
        "country": {"type": "string"},
        "short_biography": {"type": "string"},
        "famous_works": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["full_name", "year_of_birth", "country", "short_biography", "famous_works"],
    "additionalProperties": False,
}
PEOPLE = ["Marie Curie", "Charles Dickens", "Frida Kahlo", "Isaac Newton", "Jane Austen"]
FORMS = {"none": None, "any text": {"regex": "(?s:.*)"}, "schema": {"json": SCHEMA}}


def main(model: str, quantization: str, *drafts: str) -> None:
    print(f"{model}, {quantization}, {machine.cpu_name()}")
    for draft in drafts:
        llm = LLM(model, draft, quantization)
        llm.generate("To begin", SamplingParams(max_tokens=64))  # the planner learns its costs
        for temperature in (0.0, 0.7):
            replies: dict[str, list[Completion]] = {name: [] for name in FORMS}
            for person in PEOPLE:
                text = f"Describe {person} in JSON, with the keys {', '.join(SCHEMA['required'])}."
                for name, form in FORMS.items():
                    params = SamplingParams(
                        max_tokens=80, temperature=temperature, seed=1, structured_outputs=form
                    )
                    replies[name] += llm.chat([{"role": "user", "content": text}], params)
            speeds = {name: _speed(own) for name, own in replies.items()}
            print(f"{llm.description.draft}, temperature {temperature}")
            for name, speed in speeds.items():
                print(f"  {name:9} {speed:6.1f} tokens/s, {speed / speeds['none']:.2f}x")


def _speed(replies: list[Completion]) -> float:
    timed = [(len(r.token_ids) - 1, r.stats.tokens_per_second) for r in replies if r.stats.rounds]
    return sum(count for count, _ in timed) / sum(count / speed for count, speed in timed)


if __name__ == "__main__":
    main(*sys.argv[1:])
