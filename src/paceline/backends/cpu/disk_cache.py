"""Files that save work on the next launch, and that may be deleted at any time."""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

logger = logging.getLogger("paceline")


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


class DiskCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.writable = True

    def discard_others(self, name: str, keep: str) -> None:
        """Empties a folder of all but one entry: the rest were made from files since replaced."""
        with suppress(OSError):
            for entry in (self.folder / name).iterdir():
                if entry.name != keep:
                    shutil.rmtree(entry, ignore_errors=True)

    def load_into(self, name: str, buffer: memoryview) -> bool:
        """Fills the buffer with what `save` wrote, if that can be read and has the same size."""
        try:
            with (self.folder / name).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                return size == buffer.nbytes and file.readinto(buffer) == size
        except OSError:
            return False

    def load_checked(self, name: str) -> bytes | None:
        """What `save_checked` wrote, if it is still there and whole."""
        try:
            saved = (self.folder / name).read_bytes()
        except OSError:
            return None
        return saved[32:] if saved[:32] == hashlib.sha256(saved[32:]).digest() else None

    def save_checked(self, name: str, data: bytes) -> None:
        self.save(name, [hashlib.sha256(data).digest(), data])

    def save(self, name: str, parts: Iterable[Any]) -> None:
        """Writes the buffers whole or not at all, so launches can overlap or be killed."""
        if not self.writable:
            return
        path = self.folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                with open(Path(scratch, "partial"), "wb") as file:
                    file.writelines(parts)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(file.name, path)
        except OSError as error:
            self.writable = False
            logger.warning(
                "Cannot write to the cache in %s (%s), so the next launch will be slow too. "
                "Free some space, or set PACELINE_CACHE to another folder.",
                self.folder,
                error.strerror,
            )
