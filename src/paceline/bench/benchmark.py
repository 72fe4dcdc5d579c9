"""One run, from checking its settings to its last trial."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from paceline import LLM
from paceline.bench.contender import PLAIN, SPECULATIVE, local_contenders, sampling_params
from paceline.bench.peer import PeerContender, peer_client, served_model
from paceline.bench.peer_address import parse_peers
from paceline.bench.records import Sampling, Setup, Trial
from paceline.bench.result import Result
from paceline.bench.runner import run_trials, warm_up
from paceline.bench.workload import make_batches
from paceline.checkpoint.source import Checkpoint
from paceline.machine import cpu_name
from paceline.text.prompt_file import Prompt
from paceline.text.prompt_room import check_room
from paceline.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Benchmark:
    """What to time, and beside what."""

    prompts: Sequence[Prompt]
    sampling: Sampling
    streams: int = 1
    repeats: int = 1
    with_plain: bool = True
    peers: Sequence[str] = ()  # each as `[NAME=]URL[#MODEL]`
    peer_api_key: str | None = field(default=None, repr=False)

    def run(self, model: str, load: Callable[[], LLM] | None) -> Iterator[Result]:
        """Yields the result so far after each trial. Mistakes are found before the model loads.

        Without `load`, only the peers run, and `model` gives only its tokenizer.
        """
        sampling_params(self.sampling)
        batches = make_batches(self.prompts, self.streams)
        addresses = parse_peers(self.peers, reserved_names=(SPECULATIVE, PLAIN) if load else ())
        with peer_client(self.peer_api_key) as client:
            served = {address: served_model(client, address) for address in addresses}
            if llm := load() if load else None:
                tokenizer = llm.tokenizer
                encoded = (tokenizer.encode_chat(prompt.messages) for prompt in self.prompts)
                check_room(encoded, llm.max_model_len)
                contenders = local_contenders(llm, self.with_plain)
            else:
                tokenizer, contenders = Tokenizer(Checkpoint.open(model)), []
            contenders += [
                PeerContender(client, address, name, partial(_count_tokens, tokenizer))
                for address, name in served.items()
            ]
            logger.info("Warming up.")
            warm_up(contenders, self.sampling, self.streams)
            setup = Setup(
                model=model,
                engine=llm.description if llm else None,
                cpu=cpu_name(),
                sampling=self.sampling,
                streams=self.streams,
                repeats=self.repeats,
                peers={address.name: address.url for address in addresses},
            )
            trials: list[Trial] = []
            for trial in run_trials(contenders, batches, self.sampling, self.repeats):
                trials = [*trials, trial]
                yield Result(setup, len(batches) * self.repeats, trials)


def _count_tokens(tokenizer: Tokenizer, text: str) -> int:
    return len(tokenizer.encode(text, start=False))
