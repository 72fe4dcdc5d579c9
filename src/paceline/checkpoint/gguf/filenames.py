"""What the names of GGUF files tell: their type, their parts, and which one a user means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from paceline.errors import CheckpointError

SUFFIX = ".gguf"
CHOOSE_A_TYPE = "Choose the model's Q4_0, Q8_0, F16 or BF16 file."

_PART = re.compile(r"(.*)-[0-9]{5}-of-(0[0-9]{4})\.gguf")
_TYPE = re.compile(r"[-._]((?:[IT]?Q[0-9]|B?FP?(?:16|32)|(?:MX|NV)FP4)\w*)\Z", re.IGNORECASE)
_SUPPORTED_TYPE = re.compile(r"Q4_0|Q8_0|B?FP?(16|32)", re.IGNORECASE)
# Published beside a model: its vision tower, its importance matrix, and llama.cpp's drafts.
_COMPANION = re.compile(r"mmproj|imatrix|\A(mtp|dflash|dspark|eagle3)-")
_NAMES_SHOWN = 30


def parts(filename: str) -> list[str]:
    """All the files of a split model, given any of them; otherwise just that file."""
    match = _PART.fullmatch(filename)
    if not match or not int(match[2]):
        return [filename]
    return [f"{match[1]}-{part + 1:05}-of-{match[2]}{SUFFIX}" for part in range(int(match[2]))]


def model_name(filename: str) -> str:
    """Qwen3-8B for Qwen3-8B-Q4_0.gguf."""
    return _TYPE.sub("", _stem(filename))


def matching(filenames: Iterable[str], wanted: str | None = None) -> list[str]:
    """The first file of each model, or of those with the `wanted` file name or type."""
    models = {
        parts(filename)[0]
        for filename in filenames
        if filename.endswith(SUFFIX) and not _COMPANION.search(_stem(filename))
    }
    if wanted is None:
        return sorted(models)
    if wanted.endswith(SUFFIX):
        return sorted(models & {parts(wanted)[0]})
    return sorted(model for model in models if _type(model) == wanted.upper())


def choose(name: str, filenames: Iterable[str], wanted: str | None = None) -> str:
    """The one model that `name` can mean among a folder's or a repository's files."""
    filenames = list(filenames)
    found = matching(filenames, wanted)
    if len(found) == 1:
        return found[0]
    listing = ", ".join((found or matching(filenames))[:_NAMES_SHOWN])
    raise CheckpointError(
        f"{name} matches {len(found)} GGUF models. "
        + (f"Give the path of one of these: {listing}." if listing else "Check the name.")
    )


def check_type(filename: str) -> None:
    """Refuse a file by the type in its name, which saves downloading it."""
    kind = _type(filename)
    if kind and not _SUPPORTED_TYPE.fullmatch(kind):
        raise CheckpointError(
            f"{filename} has the type {kind}, which is not supported. {CHOOSE_A_TYPE}"
        )


def _stem(filename: str) -> str:
    name = PurePosixPath(filename).name
    return match[1] if (match := _PART.fullmatch(name)) else name.removesuffix(SUFFIX)


def _type(filename: str) -> str | None:
    match = _TYPE.search(f"-{_stem(filename)}")
    return match[1].upper() if match else None
