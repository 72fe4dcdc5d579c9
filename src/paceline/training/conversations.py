"""Scripts of conversations. A script yields requests, and is sent the tokens of each reply."""

import logging
from collections import defaultdict
from collections.abc import Generator, Sequence
from random import Random
from typing import TypeAlias

from paceline.text.prompt_file import Prompt
from paceline.training.errors import TrainingError
from paceline.training.prompting import Message, Prompter, Request, sampling
from paceline.training.recipe import Recipe
from paceline.training.topics import Seed, draw_seed

logger = logging.getLogger("paceline")

Script: TypeAlias = Generator[Request, list[int], None]

_USER_SHARE = 0.25  # of conversations, with a prompt file of at least `_AMPLE_PROMPTS`
_AMPLE_PROMPTS = 50
_HELD_OUT_EVERY = 20
_FOLLOW_UP_ODDS = 0.1
_ANSWER_TEMPERATURES = (0.0, 0.5)
_THINKING_STRETCH = 3  # a thought comes before the answer
_LEAST_ANSWER_ROOM = 16


class Conversations:
    """Training and held-out conversations share neither random numbers nor user's prompts."""

    def __init__(
        self, prompter: Prompter, prompts: Sequence[Prompt], recipe: Recipe, context: int
    ) -> None:
        self.prompter, self.recipe = prompter, recipe
        self.can_think = prompter.can_think()
        usable = self._fitting(prompts, context)
        self.user_share = _USER_SHARE * min(1, len(usable) / _AMPLE_PROMPTS)
        self.held_out_prompts = usable[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
        del usable[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
        self.training_prompts = usable

    def training(self, random: Random) -> Script:
        for messages in (yield from self._openings(self.training_prompts, random)):
            yield from self._converse(messages, random)

    def held_out(self, random: Random) -> Script:
        """One greedy answer: on those, acceptance can be counted exactly without the target."""
        messages, *_ = yield from self._openings(self.held_out_prompts, random)
        prompt = self.prompter.encode(messages, self.can_think and random.random() < 0.5)
        yield Request(prompt, sampling(random, 0.0, self.recipe.held_out_tokens), True)

    def _converse(self, messages: list[Message], random: Random) -> Script:
        thinking = self.can_think and random.random() < 0.5
        most = self.recipe.answer_tokens * (_THINKING_STRETCH if thinking else 1)
        while True:
            params = sampling(random, random.choice(_ANSWER_TEMPERATURES), most)
            answer = yield Request(self.prompter.encode(messages, thinking), params, True)
            if random.random() >= _FOLLOW_UP_ODDS:
                return
            reply = {"role": "assistant", "content": self.prompter.tokenizer.decode(answer)}
            messages = yield from self._invent([*messages, reply], Seed(""), random)

    def _openings(
        self, prompts: Sequence[Prompt], random: Random
    ) -> Generator[Request, list[int], list[list[Message]]]:
        """The first messages of a conversation, or of several about one passage."""
        if prompts and random.random() < self.user_share:
            by_task = defaultdict(list)  # so that a large task does not crowd out a small one
            for prompt in prompts:
                by_task[prompt.task].append(prompt)
            return [random.choice(random.choice(list(by_task.values()))).messages]
        seed = draw_seed(random)
        [first] = yield from self._invent([], seed, random)
        openings = []
        for sequel in seed.sequels:
            longer = sequel._replace(opening=first["content"] + sequel.opening)
            openings.append((yield from self._invent([], longer, random)))
        return openings or [[first]]

    def _invent(
        self, earlier: list[Message], seed: Seed, random: Random
    ) -> Generator[Request, list[int], list[Message]]:
        tokens = (yield self.prompter.invention(earlier, seed, random)) if seed.most_tokens else []
        return [*earlier, self.prompter.invented(seed, tokens)]

    def _fitting(self, prompts: Sequence[Prompt], context: int) -> list[Prompt]:
        longest = context - _LEAST_ANSWER_ROOM
        fitting = [each for each in prompts if len(self.prompter.encode(each.messages)) <= longest]
        if too_long := len(prompts) - len(fitting):
            fault = f"{too_long} of the {len(prompts)} prompts are longer than {longest} tokens"
            if not fitting:
                raise TrainingError(f"{fault}. Shorten them, or raise --max-model-len.")
            logger.warning("%s, and are left out. Raise --max-model-len to use them.", fault)
        return fitting
