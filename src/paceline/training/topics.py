"""The first words of prompts. The model writes the rest, so these only steer it across subjects."""

from random import Random
from typing import NamedTuple


class Seed(NamedTuple):
    """A prompt to be: `opening`, then what the model invents, then `closing`."""

    opening: str
    closing: str = ""
    least_tokens: int = 4
    most_tokens: int = 96


_QUESTIONS = (
    *("What is", "What are the", "Who was", "Who wrote", "When did", "Where is", "Why do"),
    *("How does", "How many", "How can I", "Which", "Is it true that", "who", "when", "where"),
    *("What is the difference between", "Explain", "Describe", "Compare", "Give me advice on"),
)
_WRITING = (
    *("Write a story about", "Write an email to", "Write a poem about", "Draft a", "Suggest"),
    *("Write a blog post about", "Imagine that you are", "Act as a", "List five", "Plan a"),
    *("Rewrite this sentence:", "Extract the", "I have been", "My friend", "Help me"),
)
_CODE = (
    *("Write a Python function that", "Write a Python class for", "Implement a function to"),
    *("Write a JavaScript function that", "Write a C++ program that", "Write an SQL query that"),
    *("Write a shell script that", "Fix the bug in this code:\n\n```python\ndef"),
    "Finish this function.\n\n```python\ndef",
    "Add the missing body.\n\nfrom typing import List\n\n\ndef",
    "Explain what this code does.\n\n```python\nimport",
)
_MATHS = (
    *("Solve for x:", "A shop sells", "A train travels", "If a", "Find the", "Calculate the"),
    *("Maria has 12", "There are 30", "What is the probability that", "A farmer has"),
)
_PASSAGES = (
    *("The government announced on Monday that", "Police said that", "A new study has found"),
    *("The company reported", "In Saturday's match,", "A 34-year-old", "Officials in"),
    *("The city of", "Born in 19", "During the war,", "The film was released in", "The river"),
    *("The album", "In biology,", "The history of", "Last summer, my", "The court ruled that"),
)
_PASSAGE_TASKS = (
    ("Summarize this article.\n\n", ""),
    ("Give a summary of the following text:\n", ""),
    ("", "\n\nSummarize the text above in a few sentences."),
    ("", "\n\nList the main facts in this passage."),
    ("Correct any mistakes, and repeat the whole text.\n\n", ""),
    ("Read the passage.\n\n", "\n\nQuote its most important sentences."),
    ("Answer from this text.\n\n", "\n\nQuestion: who or what is it about, and what happened?"),
    ("", "\n\nAccording to the passage, when and where did this take place?"),
)
_LANGUAGES = (
    ("German", ("Die Regierung hat", "Am Montag wurde", "Ich habe", "Nach Angaben der", "Es ist")),
    ("French", ("Le gouvernement a", "Je voudrais", "Selon les", "Pourquoi les")),
    ("Spanish", ("El presidente", "Me gustaría", "Según el", "¿Cómo se")),
    ("Italian", ("La città di", "Vorrei sapere")),
    ("Portuguese", ("O governo", "Eu gostaria de")),
    ("Russian", ("В этом году", "Почему")),  # noqa: RUF001 (Cyrillic on purpose)
    ("Chinese", ("请解释", "今天")),
    ("Japanese", ("日本の", "私は")),
)
_PASSAGE_TOKENS = (60, 120, 200, 350, 550, 800)


def draw_seed(random: Random) -> Seed:
    shares = {_anything: 20, _request: 52, _passage: 16, _other_language: 12}
    [kind] = random.choices(list(shares), list(shares.values()))
    return kind(random)


def _anything(random: Random) -> Seed:
    return Seed("")


def _request(random: Random) -> Seed:
    [openings] = random.choices((_QUESTIONS, _WRITING, _CODE, _MATHS), (4, 3, 4, 2))
    return Seed(random.choice(openings), most_tokens=40 if openings is _QUESTIONS else 96)


def _passage(random: Random) -> Seed:
    """A long prompt whose answer copies from it."""
    before, after = random.choice(_PASSAGE_TASKS)
    length = random.choice(_PASSAGE_TOKENS)
    return Seed(before + random.choice(_PASSAGES), after, length, length + 40)


def _other_language(random: Random) -> Seed:
    language, openings = random.choice(_LANGUAGES[: random.choice((3, len(_LANGUAGES)))])
    foreign = random.choice(openings)
    opening = random.choice(
        (
            foreign,
            f"Translate from {language} into English: {foreign}",
            f"What does this mean in English?\n{foreign}",
            f"Translate into {language}: {random.choice(_PASSAGES)}",
        )
    )
    return Seed(opening, least_tokens=12, most_tokens=48)
