"""Ranks that several tests share, since each takes seconds to start."""

import functools

import psutil
import pytest

from paceline.loading.leader import WORKER_MODULE
from paceline.parallel.team import Team
from support.engines import load


@pytest.fixture(scope="session")
def shared_team():
    """Gives the team of a size. Like torchrun's, it outlives a model that fails to load."""
    started = []

    @functools.cache
    def team_of(size):
        team = Team.start(WORKER_MODULE, size)
        started.append((team, team.workers))
        team.workers = None
        return team

    yield team_of
    team_of.cache_clear()
    for team, workers in started:
        team.workers = workers
        team.end_workers()


@pytest.fixture(scope="session")
def load_split(shared_team):
    """Like `load`, on the shared team of `size` ranks."""

    def load_on(size, *arguments, **options):
        team = shared_team(size)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Team, "start", lambda *_: team)
            return load(*arguments, tensor_parallel_size=size, **options)

    return load_on


def workers_of(llm):
    return [psutil.Process(process.pid) for process in llm.loader.team.workers.processes.values()]


def is_gone(process):
    """An orphan stays a zombie where nothing reaps it, as in some containers."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def listening_addresses(process):
    connections = process.net_connections("tcp")
    return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}


def assert_near(replies, expected, tolerance):
    """The same tokens, with nearly the same log-probabilities."""
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
    assert chosen_logprobs(replies) == pytest.approx(chosen_logprobs(expected), abs=tolerance)


def chosen_logprobs(replies):
    return [
        logprobs[token]
        for reply in replies
        for token, logprobs in zip(reply.token_ids, reply.logprobs, strict=True)
    ]
