"""Checks the kernels on a kind of card, the first time that one is used."""

import hashlib
import logging
import textwrap
from pathlib import Path

import torch
import triton

from paceline import machine
from paceline.backends.cuda.card import Card
from paceline.backends.cuda.matrices import pack
from paceline.backends.cuda.probe import DRAFT_RESULTS, TARGET_RESULTS, Probe, round_is_right
from paceline.backends.reference import ReferenceBackend
from paceline.backends.rounds import RoundBackend
from paceline.checkpoint.formats import dequantize
from paceline.errors import PacelineError

logger = logging.getLogger("paceline")

TOLERANCE = 0.02  # of a result's norm; rounding operands to BF16 costs about 0.003
_WAYS_OUT = "another version of PyTorch and Triton, or use backend='reference' or device='cpu'"


class KernelError(PacelineError):
    """The GPU kernels do not run on this card, or give wrong results."""


def check_once(backend: RoundBackend, card: Card) -> None:
    record = machine.cache_folder() / "checked-cards" / _fingerprint(card)
    if record.exists():
        return
    logger.info("Checking the GPU kernels on %s. This is done once.", card.name)
    where = f"On {backend.device} ({card.name}, with Triton {triton.__version__})"
    try:
        faults = find_faults(backend, card)
    except Exception as error:  # Triton, its C compiler and the driver share no narrower type
        cause = textwrap.shorten(getattr(error, "error_message", None) or str(error), 200)
        raise KernelError(
            f"{where}, the kernels do not start ({cause}). Triton needs a C compiler, Python's "
            f"headers and some free memory on the card. If it has them, try {_WAYS_OUT}."
        ) from error
    if faults:
        raise KernelError(f"{where}, {'; '.join(faults)}. Try {_WAYS_OUT}.")
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{card.name}\n")
    except OSError as error:
        logger.warning("The GPU kernels will be checked at every start: %s", error)


def find_faults(backend: RoundBackend, card: Card) -> list[str]:
    found = Probe(backend, lambda weight, packing: pack(weight, packing, card)).results()
    expected = Probe(
        ReferenceBackend(backend.device),
        lambda weight, _: (
            weight.float() if isinstance(weight, torch.Tensor) else dequantize(weight)
        ),
    ).results()
    faults = []
    names = TARGET_RESULTS, TARGET_RESULTS, DRAFT_RESULTS
    for results in zip(names, found, expected, strict=True):
        for name, result, truth in zip(*results, strict=True):
            if not (result - truth).norm() <= TOLERANCE * truth.norm():
                faults.append(f"{name} disagrees with the reference")
    for name, in_prompt, in_tree in zip(TARGET_RESULTS, found[0], found[1], strict=True):
        if not torch.equal(in_prompt[-1], in_tree[-1]):
            faults.append(f"{name} gives a row different results in different batches")
    if not round_is_right(backend):
        faults.append("a whole round guesses or samples the wrong tokens")
    return list(dict.fromkeys(faults))


def _fingerprint(card: Card) -> str:
    """Changes with anything that could change what the kernels compute."""
    digest = hashlib.sha256(repr((card, triton.__version__, torch.__version__)).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]
