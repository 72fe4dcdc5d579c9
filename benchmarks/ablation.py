"""What each part of speculation adds: the parts are switched on one after another.

    python benchmarks/ablation.py MODEL DRAFT FORMAT PROMPT_FILE COUNT MAX_TOKENS

Users have no switch for trees or for the compact head, so this patches them out.
"""

import sys
from pathlib import Path
from unittest import mock

from paceline import LLM, Completion, SamplingParams, machine
from paceline.engine.planner import odds
from paceline.loading import drafts
from paceline.loading.draft_heads import HeadPlan
from paceline.text.prompt_file import read_prompts


def main(model: str, draft: str, quantization: str, file: str, count: str, tokens: str) -> None:
    def load(**config: object) -> LLM:
        return LLM(model, draft, quantization, speculative_config=config)

    whole = load()
    # Each variant is an engine, and how many guesses its planner takes at a node.
    variants = {"plain": (whole.without_draft(), 1)}
    variants |= {f"chain of {n}": (load(num_speculative_tokens=n), 1) for n in (1, 3)}
    if "DFlash" in whole.description.draft:
        with mock.patch.object(drafts, "borrowed_head", lambda target, _: HeadPlan(target)):
            variants["planner, full head"] = load(lookup=False), 1
    variants["planner, compact head"] = load(lookup=False), 1
    variants["+ trees"] = load(lookup=False), odds.BRANCHES
    variants["+ lookup"] = whole, odds.BRANCHES

    replies: dict[str, list[Completion]] = {name: [] for name in variants}
    for prompt in read_prompts(Path(file))[: int(count)]:
        for name, (llm, branches) in variants.items():
            with mock.patch.object(odds, "BRANCHES", branches):
                replies[name] += llm.chat(prompt.messages, SamplingParams(max_tokens=int(tokens)))

    print(f"{model}, {quantization}, {machine.cpu_name()}")
    for name, own in replies.items():
        timed = [(len(r.token_ids) - 1, r.stats) for r in own if r.stats.rounds]
        later = sum(count for count, _ in timed)
        seconds = sum(count / stats.tokens_per_second for count, stats in timed)
        rounds = sum(stats.rounds for _, stats in timed)
        print(f"{name:22} {later / seconds:6.1f} tokens/s, acceptance length {later / rounds:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
