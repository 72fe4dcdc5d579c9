"""Rank 0's loader, which has the other ranks load their parts alongside."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial

from paceline.engine.engine import Engine
from paceline.loading.draft_choice import DraftChoice
from paceline.loading.follower import summary
from paceline.loading.loader import Loader
from paceline.loading.memory import Capacity
from paceline.loading.options import Options
from paceline.outputs import Description
from paceline.parallel.errors import RankError
from paceline.parallel.exchange import Exchange
from paceline.parallel.link import Link, torchrun_store
from paceline.parallel.mirror import MirroredBackend
from paceline.parallel.rank import Rank
from paceline.parallel.splitting import Share
from paceline.parallel.team import Team

WORKER_MODULE = "paceline.loading.worker"


class Leader(Loader):
    def __init__(self, options: Options) -> None:
        size = options.tensor_parallel_size
        rank = Rank.of_torchrun(size)
        team = rank and _torchrun_team(rank)  # first, so that its ranks learn of any ending
        super().__init__(options, rank or Rank(0, size, 0, size))
        Share(self.weights, self.rank)  # refuses too many ranks, before any is started
        self.team = team or Team.start(WORKER_MODULE, size)
        with self._ending_workers_on_failure():
            self._open_everywhere()

    @property
    def healthy(self) -> bool:
        return self.team.healthy

    def describe(self, choice: DraftChoice) -> Description:
        alone, size = super().describe(choice), self.rank.size
        return replace(alone, device=f"{alone.device} ({size} ranks)", threads=size * self.threads)

    def engine(self, choice: DraftChoice) -> tuple[Engine, int]:
        with nullcontext() if self.weights.loaded else self._ending_workers_on_failure():
            return self._engine(choice)

    @contextmanager
    def _ending_workers_on_failure(self) -> Iterator[None]:
        """Until the first engine stands. A traceback may keep this loader alive for long."""
        try:
            yield
        except BaseException:
            self.team.end_workers()
            raise

    def _open_everywhere(self) -> None:
        team, device, (draft, lookup) = self.team, self.backend.device, self.choice
        draft_name = draft.name if draft else "lookup" if lookup else "none"
        self._number = team.ask("open", self.options.model_dump(), str(device), draft_name)
        team.drop_with(self, self._number)
        own = summary(self)
        for rank, other in zip(self.rank.others, team.answers(self._number), strict=True):
            if differing := [name for name in own if own[name] != other.get(name)]:
                raise RankError(
                    f"Rank {rank} differs from rank 0 in its {' and '.join(differing)}. Give "
                    "every machine the same checkpoints, and choose a back end that all can run."
                )
        exchange = Exchange(self.rank, team.link.group(device))
        self.split(exchange)
        with team.together("connect", self._number):
            exchange.connect(device)

    def _engine(self, choice: DraftChoice) -> tuple[Engine, int]:
        team, chosen = self.team, [self._number, bool(choice.draft), choice.lookup]
        own = self.capacity(choice)
        capacity = Capacity(*map(min, own, *team.answers(team.ask("capacity", *chosen))))
        number = team.ask("build", *chosen, capacity)
        announce = partial(team.together, "run", number)
        team.drop_with(announce, number)
        backend = MirroredBackend(self.backend, announce)
        built = self.build(choice, capacity, backend, lambda: team.check_answers(number))
        team.answers(number)
        return built


@cache
def _torchrun_team(rank: Rank) -> Team:
    """torchrun starts its ranks once, so they serve every model that this process loads."""
    return Team(Link(rank, torchrun_store()))
