"""The first words of prompts. The model writes the rest, so these only steer it across subjects."""

from random import Random
from typing import NamedTuple


class Seed(NamedTuple):
    """A prompt to be: `opening`, then what the model invents."""

    opening: str
    least_tokens: int = 4
    most_tokens: int = 96  # with none, the prompt is whole as it stands
    temperature: float = 0.9
    # Each is added to the prompt to make one more. A passage is too dear to be used only once.
    sequels: tuple["Seed", ...] = ()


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
_SUMMARY_OPENINGS = (
    *("Summarize this article.\n\n", "Give a summary of the following text:\n", "Summarize: "),
    *("Sum up: ", "Shorten this. ", "Correct any mistakes, and repeat the whole text.\n\n"),
)
_SUMMARY_ENDINGS = ("", " ", "\n", "\n\nSummary:", "\n\nKeep the names and numbers.")
_READING_OPENINGS = ("", "", "", "Read the passage.\n\n", "Answer from this text.\n\n")
_READING_TASKS = (
    *("Summarize the text above in a few sentences.", "List the main facts in this passage."),
    *("Quote its most important sentences.", "Who or what is it about, and what happened?"),
)
_QUESTION_WORDS = ("who", "what", "when did", "where", "how many", "Why did", "Question: Which")
_GERMAN = (
    *("Die Regierung hat", "Am Montag wurde", "Ich habe", "Nach Angaben der", "Es ist", "Wir"),
    *("Der Bürgermeister", "Das Unternehmen", "Im Jahr 20", "Viele Menschen", "Die Polizei", "Er"),
    *("Auch in", "Für die", "Bei einem", "Sie sagte, dass", "Mit dem", "In den letzten", "Eine"),
)
_LANGUAGES = (
    ("German", _GERMAN),
    ("French", ("Le gouvernement a", "Je voudrais", "Selon les", "Pourquoi les")),
    ("Spanish", ("El presidente", "Me gustaría", "Según el", "¿Cómo se")),
    ("Italian", ("La città di", "Vorrei sapere")),
    ("Portuguese", ("O governo", "Eu gostaria de")),
    ("Russian", ("В этом году", "Почему")),  # noqa: RUF001 (Cyrillic on purpose)
    ("Chinese", ("请解释", "今天")),
    ("Japanese", ("日本の", "私は")),
)
_PASSAGE_TOKENS = (60, 100, 150, 220, 300, 450, 650, 1000)
# Hot text has rare words, which an answer can only have by copying them.
_COPIED_TEMPERATURES = (0.9, 1.1, 1.3)


def draw_seed(random: Random) -> Seed:
    shares = {_anything: 10, _request: 44, _passage: 16, _other_language: 30}
    [kind] = random.choices(list(shares), list(shares.values()))
    return kind(random)


def _anything(random: Random) -> Seed:
    return Seed("")


def _request(random: Random) -> Seed:
    [openings] = random.choices((_QUESTIONS, _WRITING, _CODE, _MATHS), (4, 3, 4, 2))
    return Seed(random.choice(openings), most_tokens=40 if openings is _QUESTIONS else 96)


def _passage(random: Random) -> Seed:
    """A long prompt whose answer copies from it."""
    if random.random() < 0.5:
        before = random.choice(_SUMMARY_OPENINGS)
        sequels = [Seed(ending, most_tokens=0) for ending in random.sample(_SUMMARY_ENDINGS, 2)]
    else:
        before = random.choice(_READING_OPENINGS)
        sequels = [Seed(f"\n{words}", 3, 12) for words in random.sample(_QUESTION_WORDS, 2)]
        sequels.append(Seed(f"\n\n{random.choice(_READING_TASKS)}", most_tokens=0))
    opening, length = before + random.choice(_PASSAGES), random.choice(_PASSAGE_TOKENS)
    return Seed(opening, length, length + 40, random.choice(_COPIED_TEMPERATURES), tuple(sequels))


def _other_language(random: Random) -> Seed:
    language, openings = random.choice(_LANGUAGES[: random.choice((1, 3, len(_LANGUAGES)))])
    foreign = random.choice(openings)
    opening = random.choice(
        (
            foreign,
            f"Translate from {language} into English: {foreign}",
            f"Translate {language} to English: {foreign}",
            f"Translate this {language} sentence to English. {foreign}",
            f"What does this mean in English?\n{foreign}",
            f"Translate into {language}: {random.choice(_PASSAGES)}",
        )
    )
    return Seed(opening, 12, random.randint(20, 60), random.choice(_COPIED_TEMPERATURES))
