"""The prompts that `paceline bench` uses when it is given none."""

from importlib.resources import files

from paceline.text.prompt_file import Prompt

WARM_UP_PROMPT = Prompt.from_text(
    "List the twelve months of the year, and for each one give the number of days that it has."
)

_BRIDGE_REPORT = (
    "The town council of Harwick voted on Tuesday to close the Mill Lane bridge to cars for "
    "fourteen months, starting in March. An inspection last autumn found that road salt had "
    "corroded a third of the steel under the deck. Engineers offered two plans: a repair costing "
    "2.1 million, which would last about twenty years, and a new deck costing 3.4 million, which "
    "would last sixty. The council chose the new deck by nine votes to four. Shopkeepers on the "
    "east bank oppose the closure, because the detour adds six kilometres and they expect to lose "
    "a quarter of their trade. In reply the council promised a free shuttle bus every twenty "
    "minutes, and a temporary footbridge for walkers and cyclists. The regional government will "
    "pay for half of the work, provided that it is finished by the following summer."
)
_MEETING_NOTES = (
    "Ines reported that the nightly backup has failed three times this month, each time because "
    "the disk filled with old log files. Tomas will add a job that deletes logs after thirty "
    "days. The mobile release is a week late: the payment screen crashes on older phones, and "
    "Priya thinks that an image library is to blame. She will try the previous version by "
    "Thursday. Support received 212 tickets, down from 260, and most were about password resets. "
    "Everyone agreed that the reset email is confusing, and Oskar will rewrite it. The move to "
    "the new office is fixed for the ninth of June, and the network must be tested before then."
)
_LIBRARY_RULES = (
    "Members of the Eastgate Library may borrow up to twelve books for three weeks, and up to "
    "four films for one week. A loan can be renewed twice, online or at the desk, unless another "
    "member has reserved the item. Late books cost 20 cents a day and late films one euro a day, "
    "up to the price of the item. Members who owe more than ten euros cannot borrow until they "
    "have paid. Children under fourteen pay no fines. Reference books and newspapers may be read "
    "in the building only. Items can be returned at any hour through the slot by the side door."
)
_KETTLE_MANUAL = (
    "Descale the kettle once a month if your water is hard. Fill it to the halfway mark with "
    "equal parts of water and white vinegar, bring it to the boil, and leave it unplugged for one "
    "hour. Pour the mixture away, rinse the kettle three times, then boil fresh water once and "
    "discard it. The filter in the spout lifts out and can be cleaned with a soft brush. Never "
    "put the kettle or its base under water. If the kettle switches off before it boils, scale "
    "has probably covered the heating plate. If the lamp blinks, it was started while empty: let "
    "it cool for ten minutes."
)


def builtin_prompts() -> list[Prompt]:
    """Two rounds of eight tasks, so that the first eight prompts are balanced too."""
    file = files("paceline.bench").joinpath("file_to_edit.txt").read_text(encoding="utf-8")
    return [
        _prompt(
            "chat",
            "I have a free weekend and a small balcony. Help me plan a first vegetable garden.",
        ),
        _prompt(
            "code",
            "Write a Python function that groups a list of words into anagrams, with a test.",
        ),
        _prompt(
            "math",
            "A bakery sells rolls for 3 dollars and loaves for 7 dollars. On Monday it sold 48 "
            "rolls and 15 loaves, and spent 96 dollars on flour. What was its profit? Show each "
            "step.",
        ),
        _prompt("summarization", f"Summarize this report in one paragraph.\n\n{_BRIDGE_REPORT}"),
        _prompt(
            "translation",
            "Translate into English: Der Zug nach Hamburg hatte vierzig Minuten Verspätung, "
            "deshalb haben wir im Bahnhof gefrühstückt. Als wir endlich ankamen, regnete es, und "
            "das Museum, das wir besuchen wollten, war montags geschlossen.",
        ),
        _prompt(
            "qa", "Why does the Moon always show the same face to the Earth? Explain in detail."
        ),
        _prompt(
            "rag",
            f"{_LIBRARY_RULES}\n\nUsing the text above, explain how long I can keep a book, and "
            "what happens if I bring it back late.",
        ),
        _prompt(
            "edit",
            "In this file, change LOW_STOCK from 5 to 8. Return the whole file with nothing else "
            f"changed.\n\n```python\n{file}```",
        ),
        _prompt(
            "chat", "Write a friendly letter to a new neighbour, inviting them to a street party."
        ),
        _prompt(
            "code",
            "Write a JavaScript class for a cache that evicts its least recently used entry.",
        ),
        _prompt(
            "math",
            "A tank holds 900 litres. One pipe fills it at 35 litres a minute while another "
            "drains it at 20. It starts one third full. When is it full? Show each step.",
        ),
        _prompt(
            "summarization", f"List the problems and actions in these notes.\n\n{_MEETING_NOTES}"
        ),
        _prompt(
            "translation",
            "Translate into English: Ma grand-mère habite un petit village près de la mer. Chaque "
            "matin, elle achète du pain, discute avec les pêcheurs, puis rentre s'occuper de son "
            "jardin, où elle cultive des tomates et des haricots depuis cinquante ans.",
        ),
        _prompt("qa", "How does a vaccine teach the immune system to recognize a virus?"),
        _prompt(
            "rag",
            f"{_KETTLE_MANUAL}\n\nUsing the text above: my kettle stops before the water boils. "
            "What is wrong, and what should I do, step by step?",
        ),
        _prompt(
            "edit",
            "In this file, rename the class Stockroom to Warehouse. Return the whole file with "
            f"nothing else changed.\n\n```python\n{file}```",
        ),
    ]


def _prompt(task: str, text: str) -> Prompt:
    return Prompt.from_text(text, task)
