"""One rank's connections: Gloo for messages, and a store for notices. Both carry only JSON.

Rank 0 sends the messages. Apart from those, a lifeline joins it to each other rank: a receive that
stays open, and so fails the moment that the process at its far end dies.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import FileStore, PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from paceline.parallel.errors import LinkError
from paceline.parallel.rank import Rank

PATIENCE = timedelta(minutes=10)  # with a living rank, which may be compiling kernels
_CONNECTING = timedelta(minutes=2)
_FOREVER = timedelta(days=36_500)
_POLL_SECONDS = 0.02
_MESSAGE, _LIFELINE = range(2)  # Gloo's tags
_LENGTH_BYTES, _FIRST_BYTES = 8, 4096  # most messages fit in the first frame


@contextmanager
def talking() -> Iterator[None]:
    """Around calls of `torch.distributed`, which reports every failure as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise LinkError(str(error)) from error


def file_store(path: Path) -> Store:
    return FileStore(str(path))


def torchrun_store() -> Store:
    store, _, _ = next(rendezvous("env://"))
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]  # the store outlives a restart
    return PrefixStore(f"paceline/{attempt}", store)


class Link:
    def __init__(
        self, rank: Rank, store: Store, check: Callable[[], object] = lambda: None
    ) -> None:
        """Waits for every rank. `check` may raise meanwhile, to give up."""
        self.rank, self._store = rank, store
        self.post("here")
        self.collect("here", check)
        with talking():
            self._groups: dict[torch.device, Any] = {torch.device("cpu"): self._connect_gloo()}
        self._gloo = self._groups[torch.device("cpu")]

    def group(self, device: torch.device) -> Any:
        """The process group for tensors on `device`."""
        if device not in self._groups:
            self._groups[device] = self._create_nccl(device)
        return self._groups[device]

    def abort(self) -> None:
        """Ends the GPU kernels that wait for a dead rank. Gloo notices by itself."""
        for device, group in list(self._groups.items()):
            if device.type == "cuda":
                # It ends them at once, but may not return while a CUDA graph refers to the group.
                threading.Thread(target=group.abort, daemon=True).start()

    def post(self, topic: str, notice: object = None) -> None:
        self._store.set(f"{topic}/{self.rank.number}", json.dumps(notice))

    def notice(self, topic: str, rank: int) -> Any:
        """What `rank` has posted, or None."""
        key = f"{topic}/{rank}"
        with talking():
            return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def collect(self, topic: str, check: Callable[[], object]) -> list[Any]:
        """Waits for every other rank's notice, however long. Unlike Gloo, it heeds Ctrl-C."""
        while not self._all_posted(topic):
            check()
            time.sleep(_POLL_SECONDS)
        return [self.notice(topic, rank) for rank in self.rank.others]

    def send(self, message: object) -> None:
        """To every other rank."""
        text = json.dumps(message, separators=(",", ":"), default=_plain).encode()
        data = bytearray(len(text).to_bytes(_LENGTH_BYTES) + text).ljust(_FIRST_BYTES)
        for frame in filter(None, (data[:_FIRST_BYTES], data[_FIRST_BYTES:])):
            self._send(frame, self.rank.others, _MESSAGE, PATIENCE)

    def receive(self) -> Any:
        """Rank 0's next message. It sleeps until there is one."""
        data = self._receive(_FIRST_BYTES, 0, _MESSAGE)
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])
        if end > _FIRST_BYTES:
            data += self._receive(end - _FIRST_BYTES, 0, _MESSAGE)
        return json.loads(data[_LENGTH_BYTES:end])

    def hold_lifeline(self, rank: int) -> bool:
        """Sleeps until `rank` says goodbye (True), or is gone (False)."""
        try:
            self._receive(1, rank, _LIFELINE)
        except LinkError:
            return False
        return True

    def say_goodbye(self, patience: timedelta) -> None:
        for rank in self.rank.others:
            with suppress(LinkError):
                self._send(bytearray(1), [rank], _LIFELINE, patience)

    def _all_posted(self, topic: str) -> bool:
        with talking():
            return self._store.check([f"{topic}/{rank}" for rank in self.rank.others])

    def _send(self, data: bytearray, ranks: Sequence[int], tag: int, patience: timedelta) -> None:
        with talking():
            for work in [self._gloo.send([_tensor(data)], rank, tag) for rank in ranks]:
                work.wait(patience)

    def _receive(self, size: int, rank: int, tag: int) -> bytearray:
        data = bytearray(size)
        with talking():
            self._gloo.recv([_tensor(data)], rank, tag).wait(_FOREVER)
        return data

    def _connect_gloo(self) -> Any:
        gloo: Any = distributed.ProcessGroupGloo
        place = PrefixStore("gloo", self._store), self.rank.number, self.rank.size
        if self.rank.spans_machines:  # on GLOO_SOCKET_IFNAME, or else the host name's address
            group = gloo(*place, _CONNECTING)
        else:
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname="127.0.0.1")]
            options._timeout, options._threads = _CONNECTING, 1
            group = gloo(*place, options)
        group.set_timeout(PATIENCE)
        return group

    def _create_nccl(self, device: torch.device) -> Any:
        if not self.rank.spans_machines:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL takes it in no other way
        store = PrefixStore(f"nccl/{len(self._groups)}", self._store)
        options = distributed.ProcessGroupNCCL.Options()
        return distributed.ProcessGroupNCCL(store, self.rank.number, self.rank.size, options)


def _tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _plain(value: Any) -> object:
    """For ranges, and NumPy's arrays and numbers."""
    return list(value) if isinstance(value, range) else value.tolist()
