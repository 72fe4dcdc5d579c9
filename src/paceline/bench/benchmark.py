"""One run, from checking its settings to its last trial."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from paceline import LLM
from paceline.bench.contender import PLAIN, SPECULATIVE, local_contenders, sampling_params
from paceline.bench.peer import PeerContender, peer_client, served_model
from paceline.bench.peer_address import PeerAddress, parse_peers
from paceline.bench.records import Sampling, Setup, Trial
from paceline.bench.result import Result
from paceline.bench.runner import run_trials, warm_up
from paceline.bench.workload import make_batches
from paceline.machine import cpu_name
from paceline.text.prompt_file import Prompt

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

    def run(self, load: Callable[[], LLM]) -> Iterator[Result]:
        """Yields the result so far after each trial. Mistakes are found before the model loads."""
        sampling_params(self.sampling)
        batches = make_batches(self.prompts, self.streams)
        addresses = parse_peers(self.peers, reserved_names=(SPECULATIVE, PLAIN))
        with peer_client(self.peer_api_key) as client:
            models = {address: served_model(client, address) for address in addresses}
            llm = load()
            contenders = local_contenders(llm, self.with_plain) + [
                PeerContender(client, address, model, partial(_count_tokens, llm))
                for address, model in models.items()
            ]
            logger.info("Warming up.")
            warm_up(contenders, self.sampling, self.streams)
            setup = self._setup(llm, addresses)
            trials: list[Trial] = []
            for trial in run_trials(contenders, batches, self.sampling, self.repeats):
                trials = [*trials, trial]
                yield Result(setup, len(batches) * self.repeats, trials)

    def _setup(self, llm: LLM, addresses: Sequence[PeerAddress]) -> Setup:
        engine = llm.description
        return Setup(
            model=engine.model,
            weight_format=engine.weight_format,
            backend=engine.backend,
            device=engine.device,
            threads=engine.threads,
            draft=engine.draft,
            cpu=cpu_name(),
            sampling=self.sampling,
            streams=self.streams,
            repeats=self.repeats,
            peers={address.name: address.url for address in addresses},
        )


def _count_tokens(llm: LLM, text: str) -> int:
    """The tokens of a piece of a reply, which has no start token before it."""
    return len(llm.tokenizer.encode(text)) - len(llm.tokenizer.encode(""))
