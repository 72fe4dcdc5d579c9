"""Finds a model in the Hugging Face cache, and downloads what is missing."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants

from paceline.checkpoint import layout
from paceline.checkpoint.gguf import filenames as gguf_filenames
from paceline.errors import CheckpointError

logger = logging.getLogger("paceline")

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
# owner/name:Q4_0, or owner/name/file.gguf
_GGUF_ID = re.compile(
    r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})"
    r"(?::(\w{1,32})|[:/]((?:\w[\w.+-]{0,99}/){0,3}\w[\w.+-]{0,200}\.gguf))",
    re.ASCII,
)
_TARGET_FILES = (layout.GENERATION_CONFIG, layout.TOKENIZER, layout.TOKENIZER_CONFIG)
_SMALL_FILES = (
    layout.CONFIG,
    *_TARGET_FILES,
    layout.SPECIAL_TOKENS,
    layout.CHAT_TEMPLATE,
    layout.LEGACY_QUANTIZATION,
    layout.WEIGHT_INDEX,
)


def is_hub_id(name: str) -> bool:
    """Tell whether a name has the form of a hub id."""
    return _HUB_ID.fullmatch(name) is not None and not name.endswith(gguf_filenames.SUFFIX)


def gguf_id(name: str) -> tuple[str, str] | None:
    """The hub id, and the wanted type or file, if a name has the form of a GGUF model's."""
    match = _GGUF_ID.fullmatch(name)
    return (match[1], match[2] or match[3]) if match else None


def cached_folder(hub_id: str, revision: str | None) -> Path | None:
    """Return the cached snapshot if it is complete, without any network request."""
    folder = _snapshot(hub_id, revision)
    needed = [layout.CONFIG, *layout.weight_filenames(folder)]
    if not layout.is_dflash(layout.read_json(folder / layout.CONFIG)):
        # A draft borrows these from its target. The cache marks those that a repository lacks.
        absent = folder.parents[1] / ".no_exist" / folder.name
        needed += [name for name in _TARGET_FILES if not (absent / name).exists()]
    return folder if all((folder / name).is_file() for name in needed) else None


def cached_gguf(hub_id: str, wanted: str, revision: str | None) -> Path | None:
    """Return the cached file if all its parts are there, without any network request."""
    folder = _snapshot(hub_id, revision)
    cached = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    found = gguf_filenames.matching(cached, wanted)
    complete = len(found) == 1 and set(gguf_filenames.parts(found[0])) <= set(cached)
    return folder / found[0] if complete else None


def download_gguf(hub_id: str, wanted: str, revision: str | None) -> Path:
    """Fetch one GGUF model of a repository, and nothing else."""
    from huggingface_hub import HfApi

    with _explained(hub_id, revision):
        offered = HfApi().list_repo_files(hub_id, revision=revision)
    filename = gguf_filenames.choose(f"{hub_id}:{wanted}", offered, wanted)
    gguf_filenames.check_type(filename)
    logger.info("Fetching %s of %s from the Hugging Face Hub", filename, hub_id)
    parts = gguf_filenames.parts(filename)
    with _explained(hub_id, revision):
        paths = {part: _download_large(hub_id, revision, part) for part in parts}
    return paths[filename]


def download_small_files(hub_id: str, revision: str | None) -> Path:
    """Fetch the config and tokenizer, and return the snapshot's folder.

    They come before the weights, so that a copy with all its weights has all of these too.
    """
    from huggingface_hub import snapshot_download

    logger.info("Fetching %s from the Hugging Face Hub", hub_id)
    with _explained(hub_id, revision):
        folder = Path(snapshot_download(hub_id, revision=revision, allow_patterns=[*_SMALL_FILES]))
    if not layout.is_dflash(layout.read_json(folder / layout.CONFIG)):
        _mark_absent(hub_id, folder)
    return folder


def download_weights(hub_id: str, folder: Path) -> None:
    """Fetch the safetensors files of the snapshot that `download_small_files` began."""
    from huggingface_hub import errors

    for filename in layout.weight_filenames(folder):
        # Opening the checkpoint explains a file that the repository lacks.
        with _explained(hub_id, folder.name), suppress(errors.RemoteEntryNotFoundError):
            _download_large(hub_id, folder.name, filename)


def _mark_absent(hub_id: str, folder: Path) -> None:
    """Only a request for the very file makes the cache note that it does not exist."""
    from huggingface_hub import errors, hf_hub_download

    for name in _TARGET_FILES:
        if not (folder / name).exists():
            with suppress(errors.EntryNotFoundError, errors.HfHubHTTPError):
                hf_hub_download(hub_id, name, revision=folder.name)


def _snapshot(hub_id: str, revision: str | None) -> Path:
    """Where the cache would have it.

    This follows the cache's documented layout, because the hub's own look-up imports an HTTP
    client, which adds a quarter of a second to every launch.
    """
    repository = Path(constants.HF_HUB_CACHE) / f"models--{hub_id.replace('/', '--')}"
    revision = revision or constants.DEFAULT_REVISION
    reference = repository / "refs" / revision
    commit = layout.read_text(reference).strip() if reference.is_file() else revision
    return repository / "snapshots" / commit


def _download_large(hub_id: str, revision: str | None, filename: str) -> Path:
    """On this thread: after Ctrl-C, `snapshot_download` waits for every file that has begun."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(hub_id, filename, revision=revision))


@contextmanager
def _explained(hub_id: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{hub_id} is gated. Accept its terms on its Hugging Face page, then run "
            "`hf auth login` or set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{hub_id} is neither a folder nor a model on the Hugging Face Hub. Check the "
            "spelling (a hub id is owner/name); for a private model, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(
            f"{hub_id} has no revision {revision!r}. Give a branch, tag or commit that it has."
        ) from error
    except Exception as error:  # the hub's two transports and the disk share no narrower type
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{hub_id} is not a folder, is not fully in the cache, and could not be downloaded "
            f"({cause}). Check the name, the network connection, HF_HUB_OFFLINE, and that "
            "HF_HOME is writable and has room, then try again."
        ) from error
