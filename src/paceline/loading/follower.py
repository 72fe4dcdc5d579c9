"""What a rank other than 0 does: loads its part of each model, and repeats rank 0's device work."""

import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from paceline.errors import PacelineError
from paceline.loading.draft_choice import DraftChoice
from paceline.loading.loader import Loader
from paceline.loading.memory import Capacity
from paceline.loading.options import Options
from paceline.parallel.errors import LinkError
from paceline.parallel.exchange import Exchange
from paceline.parallel.link import Link, torchrun_store
from paceline.parallel.mirror import MirroredBackend
from paceline.parallel.rank import Rank

logger = logging.getLogger("paceline")


def follow_if_not_first(tensor_parallel_size: int) -> None:
    """On torchrun's other ranks, serves rank 0 until it ends, and then ends the process."""
    rank = Rank.of_torchrun(tensor_parallel_size)
    if rank is None or rank.leads:
        return
    logger.setLevel(logging.WARNING)
    sys.stdout.flush()
    link = Link(rank, torchrun_store())
    if threading.current_thread() is threading.main_thread():
        # torchrun passes these to every rank, and rank 0 may want to finish its replies.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    follow(link, os._exit)


def follow(link: Link, leave: Callable[[int], object]) -> NoReturn:
    """`leave(status)` ends the process once rank 0 has, whatever this rank is doing then."""
    lifeline = threading.Thread(target=lambda: leave(0 if link.hold_lifeline(0) else 1))
    lifeline.start()
    try:
        follower = Follower(link)
        while True:
            follower.obey(*link.receive())
    except LinkError:  # another rank has stopped, and leaving first would take the blame
        lifeline.join()
    except BaseException as error:
        logger.exception("Rank %d failed.", link.rank.number)
        link.post("failure", f"{type(error).__name__}: {error}")
    finally:
        os._exit(0)  # or torchrun would kill rank 0 before it could report this


def summary(loader: Loader) -> dict[str, str]:
    """What must be the same on every rank, for their exchanges to match."""
    draft = loader.choice.draft
    return {
        "back end": loader.backend.name,
        "model": loader.config.model_dump_json(),
        "weight format": loader.weights.format_name,
        "draft": draft.config.model_dump_json() if draft else "",
    }


class Follower:
    """Carries out the orders of `Leader`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._made: dict[int, Any] = {}  # a loader or an engine's routines, by its order's number

    def obey(self, number: int, dropped: list[int], name: str, arguments: list[Any]) -> None:
        if dropped:
            self._made = {key: made for key, made in self._made.items() if key not in dropped}
            gc.collect()
        match name, arguments:
            case "run", [engine, routine, values]:
                self._made[engine][routine](*values)
            case "connect", [loader]:
                self._connect(self._made[loader])
            case _:
                self._answer(number, name, arguments)

    def _answer(self, number: int, name: str, arguments: list[Any]) -> None:
        """These orders exchange nothing, so a mistake in one leaves the ranks in step."""
        work: Any = {"open": self._open, "capacity": self._capacity, "build": self._build}[name]
        try:
            answer = {"value": work(number, *arguments)}
        except PacelineError as error:
            answer = {"error": str(error), "kind": type(error).__name__}
        self._link.post(f"answer/{number}", answer)

    def _open(self, number: int, given: dict[str, Any], device: str, draft: str) -> dict[str, str]:
        rank = self._link.rank
        loader = Loader(Options.check(**given | {"device": rank.own_device(device)}), rank, draft)
        torch.set_num_threads(loader.threads)
        if loader.backend.device.type == "cuda":
            torch.cuda.set_device(loader.backend.device)
        self._made[number] = loader
        return summary(loader)

    def _connect(self, loader: Loader) -> None:
        exchange = Exchange(loader.rank, self._link.group(loader.backend.device))
        loader.split(exchange)
        exchange.connect(loader.backend.device)

    def _capacity(self, _: int, opened: int, drafts: bool, lookup: bool) -> Capacity:
        loader: Loader = self._made[opened]
        return loader.capacity(_choice(loader, drafts, lookup))

    def _build(self, number: int, opened: int, drafts: bool, lookup: bool, fits: list[Any]) -> None:
        loader: Loader = self._made[opened]
        backend = MirroredBackend(loader.backend)
        loader.build(_choice(loader, drafts, lookup), Capacity(*fits), backend)
        self._made[number] = backend.routines


def _choice(loader: Loader, drafts: bool, lookup: bool) -> DraftChoice:
    return DraftChoice(loader.choice.draft if drafts else None, lookup)
