"""Files that save work on the next launch, and that may be deleted at any time."""

import logging
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

logger = logging.getLogger("paceline")


class DiskCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.writable = True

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
