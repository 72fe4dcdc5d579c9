"""Times every feature through every interface that has it, and prints a Markdown table.

    python benchmarks/paths.py MODEL [PATTERN]

PATTERN is a regular expression that picks rows by "case: interface", as in "top-p|streams: HTTP".
Weights are q8_0 unless the case says otherwise, and all else is the default. Start-up runs from the
launch to one token; run "greedy.*Python" once beforehand, so that the disk caches are full.

"First token" is the median over the prompts. "ms a token" runs from the earliest token of all to
the last. A feature changes the text and so the acceptance; "no draft" shows its own cost.
"""

import re
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import groupby
from multiprocessing import get_context

from paths_cases import Case, all_cases
from paths_interfaces import Answer, Run, command, http, now, python

from paceline import machine

INTERFACES = {"Python": python, "command": command, "HTTP": http}
START_UP = Case("start-up", ["Hello"], 1)
WARM_UP = Case("warm-up", ["Tell me a story."], 48)  # the planner learns its costs
COLUMNS = (
    "First token, s",
    "ms a token",
    "Acceptance",
    "ms a token, no draft",
    "Total, s",
    "Peak MB",
)


def main(model: str, pattern: str = "") -> None:
    cases, rows = [START_UP, *all_cases(model)], {}
    for interface in INTERFACES:
        wanted = [c for c in cases if re.search(pattern, f"{c.name}: {interface}")]
        if interface == "command":  # one prompt a launch, and nothing kept between launches
            wanted = [c for c in wanted if len(c.prompts) == 1 and not c.cached]
            wanted = [replace(c, plain_too=False, repeats=1) for c in wanted]
        for _, group in groupby(wanted, lambda case: case.quantization):
            # A process of its own, so that imports are timed and memory starts afresh.
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                rows |= process.submit(measure, model, interface, list(group)).result()
    print(f"{model} on {machine.available_cores()} cores of {machine.cpu_name()}\n")
    print(_line("Case", "Interface", *COLUMNS))
    print(_line("---", "---", *["--:"] * len(COLUMNS)))
    for key in ((case.name, interface) for case in cases for interface in INTERFACES):
        if key in rows:
            print(_line(*key, *rows[key]))


def measure(model: str, interface: str, cases: list[Case]) -> dict[tuple[str, str], list[str]]:
    rows, launched = {}, now()
    with INTERFACES[interface](model, cases[0].quantization) as answer:
        if cases[0] == START_UP:
            run = answer(cases.pop(0), True)
            rows[START_UP.name, interface] = _cells(launched, now(), run, None)
        if interface != "command":
            answer(WARM_UP, True)
        for case in cases:
            if case.cached:
                answer(replace(case, max_tokens=1), True)
            drafted = _fastest(answer, case, True)
            plain = _fastest(answer, case, False)[2] if case.plain_too else None
            rows[case.name, interface] = cells = _cells(*drafted, plain)
            print(_line(case.name, interface, *cells), file=sys.stderr)
    return rows


def _fastest(answer: Answer, case: Case, speculate: bool) -> tuple[float, float, Run]:
    timed = []
    for _ in range(case.repeats):
        started, run = now(), answer(case, speculate)
        timed.append((started, now(), run))
    return min(timed, key=lambda each: each[1] - each[0])


def _cells(started: float, ended: float, run: Run, plain: Run | None) -> list[str]:
    later = sum(reply.tokens - 1 for reply in run.replies)
    rounds = sum(reply.rounds for reply in run.replies)
    return [
        f"{statistics.median(reply.first for reply in run.replies) - started:.3f}",
        _pace(run) if later else "",
        f"{later / rounds:.2f}" if later else "",
        _pace(plain) if plain else "",
        f"{ended - started:.2f}",
        f"{run.peak_bytes / 1e6:.0f}",
    ]


def _pace(run: Run) -> str:
    firsts, lasts, tokens, _ = zip(*run.replies, strict=True)
    return f"{(max(lasts) - min(firsts)) / (sum(tokens) - 1) * 1e3:.2f}"


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main(*sys.argv[1:])
