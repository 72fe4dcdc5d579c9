"""Each kind of draft: whether it fits the target, what it takes, and how it is put to work."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from torch import Tensor

from paceline.backends.base import Backend, Limits
from paceline.backends.batch import MAX_TREE_NODES
from paceline.checkpoint.formats import BLOCK, Quantization
from paceline.checkpoint.matrix import MatrixSource
from paceline.checkpoint.source import Checkpoint
from paceline.drafting.base import Drafter
from paceline.drafting.dflash import DFlashDrafter
from paceline.drafting.small_model import SmallModelDrafter
from paceline.engine.target import TapReader
from paceline.errors import DraftError
from paceline.loading.options import SpeculativeConfig
from paceline.models.cache import Cache
from paceline.models.config import LayerConfig
from paceline.models.decoder import Decoder
from paceline.models.decoder_weights import decoder_weights
from paceline.models.dflash import DFlash
from paceline.models.dflash_weights import dflash_weights
from paceline.models.head import CandidateHead
from paceline.models.weights import HEAD, Weights
from paceline.text.tokenizer import Tokenizer

DEFAULT_WIDTH = 4  # of a fixed chain, for a draft that has no block
_COMPACT: Quantization = "q4_0"
# Where even a compact head is this share of the target, a draft keeps to the first quarter of the
# vocabulary: BPE numbers tokens by frequency. Larger vocabularies mix languages, and do not.
_COSTLY_HEAD, _ORDERED_VOCABULARIES = 0.05, range(16_384, 65_537)


class Built(NamedTuple):
    drafter: Drafter
    reader: TapReader | None = None


@dataclass(frozen=True)
class Setting:
    """What a draft has to fit."""

    target: Weights[Decoder]
    tokenizer: Tokenizer
    backend: Backend
    config: SpeculativeConfig


class Draft(Protocol):
    """A draft whose headers have been checked. `build` reads its weights."""

    kind: str
    name: str
    config: LayerConfig
    width: int  # of a fixed chain
    matrices: int

    def device_bytes(self) -> int: ...

    def build(self, cache: Cache, limits: Limits, on_matrix: Callable[[], object]) -> Built: ...


def _quantizable(weights: Weights[Decoder] | Weights[DFlash]) -> bool:
    return all(source.shape[1] % BLOCK == 0 for source in weights.matrices.values())


def _exact_rows(weights: Weights[Decoder], backend: Backend) -> Tensor:
    """The head as the checkpoint has it, which is the embedding where the two are tied."""
    [name] = weights.matrices[HEAD].names
    if name != HEAD:
        return weights.model.embedding
    return weights.checkpoint.tensor(name).to(backend.device)


def _exact_rows_bytes(weights: Weights[Decoder], backend: Backend) -> int:
    """Nothing where they are the embedding, or are read in place from the file."""
    head = weights.matrices[HEAD]
    if head.names != (HEAD,) or backend.device.type == "cpu":
        return 0
    return math.prod(head.shape) * head.dtype.itemsize


def _compact_head(setting: Setting) -> MatrixSource | None:
    """A cheaper copy of the target's head to shortlist with, if there can be one."""
    head, backend = setting.target.matrices[HEAD], setting.backend
    vocabulary, width = head.shape
    if setting.config.fixed or width % BLOCK:
        return None
    compact = replace(head, quantization=_COMPACT)
    costly = backend.matrix_bytes(compact) > _COSTLY_HEAD * setting.target.device_bytes(backend)
    if costly and vocabulary in _ORDERED_VOCABULARIES:
        return replace(compact, height=vocabulary // 4)
    return None if compact == head else compact


class DFlashDraft:
    def __init__(self, checkpoint: Checkpoint, setting: Setting) -> None:
        self.setting, self.name = setting, checkpoint.name
        target_head, fixed = setting.target.matrices[HEAD], setting.config.fixed
        self.weights = dflash_weights(checkpoint, setting.target.model.config)
        # A fixed chain is the published algorithm. The planner's draft need only be near it.
        quantization = target_head.quantization
        if not fixed and setting.backend.device.type == "cpu":
            quantization = "q8_0" if _quantizable(self.weights) else None
        self.weights.set_format(quantization, setting.config.bf16_emulation)
        self.compact_head = _compact_head(setting)

        config = self.weights.model.config
        self.config: LayerConfig = config
        self.kind = "DFlash2" if config.is_dflash2 else "DFlash"
        self.width = setting.config.num_speculative_tokens or config.block_size - 1
        self.width = min(self.width, MAX_TREE_NODES - 1)
        self.matrices = len(self.weights.matrices)

    def device_bytes(self) -> int:
        backend = self.setting.backend
        total = self.weights.device_bytes(backend)
        if self.compact_head:
            total += backend.matrix_bytes(self.compact_head)
            total += _exact_rows_bytes(self.setting.target, backend)
        return total

    def build(self, cache: Cache, limits: Limits, on_matrix: Callable[[], object]) -> Built:
        target, backend = self.setting.target, self.setting.backend
        model = self.weights.load(backend, on_matrix)
        head = CandidateHead(target.model.lm_head.weight)
        if self.compact_head:
            head = CandidateHead(
                backend.load_matrix(self.compact_head), _exact_rows(target, backend)
            )
        embedding = target.model.embedding
        drafter = DFlashDrafter(
            self.name, model, embedding, head, backend, cache, limits, self.width
        )
        return Built(drafter, reader=drafter)


class SmallModelDraft:
    kind = "small model"

    def __init__(self, checkpoint: Checkpoint, setting: Setting) -> None:
        self.setting, self.name = setting, checkpoint.name
        self.weights = decoder_weights(checkpoint)
        self.config: LayerConfig = self.weights.model.config
        self._check_vocabulary(Tokenizer(checkpoint))
        quantization = setting.target.matrices[HEAD].quantization
        self.compact = not setting.config.fixed and _quantizable(self.weights)
        if self.compact:
            quantization = _COMPACT
        self.weights.set_format(quantization, setting.config.bf16_emulation)
        if self.compact:
            self.weights.matrices[HEAD] = replace(
                self.weights.matrices[HEAD], quantization=_COMPACT
            )
        self.width = setting.config.num_speculative_tokens or DEFAULT_WIDTH
        self.matrices = len(self.weights.matrices)

    def device_bytes(self) -> int:
        backend = self.setting.backend
        exact_rows = _exact_rows_bytes(self.weights, backend) if self.compact else 0
        return self.weights.device_bytes(backend) + exact_rows

    def build(self, cache: Cache, limits: Limits, on_matrix: Callable[[], object]) -> Built:
        backend, vocabulary = self.setting.backend, self.setting.target.model.config.vocab_size
        model = self.weights.load(backend, on_matrix)
        head = None
        if self.compact:
            head = CandidateHead(model.lm_head.weight, _exact_rows(self.weights, backend))
        return Built(SmallModelDrafter(self.name, model, head, backend, cache, limits, vocabulary))

    def _check_vocabulary(self, tokenizer: Tokenizer) -> None:
        """Either may add tokens at the end, but no id may mean two things."""
        own, target = tokenizer.vocabulary(), self.setting.tokenizer.vocabulary()
        sizes = self.config.vocab_size, self.setting.target.model.config.vocab_size
        remedy = "Use a small model of the target's own family, or draft='lookup'."
        if own and target:
            fewer, more = sorted((own, target), key=len)
            differing = [token for token, index in fewer.items() if more.get(token) != index]
            if differing:
                token = min(differing, key=fewer.__getitem__)
                raise DraftError(
                    f"{self.name} has another vocabulary than the target: {token!r} is token "
                    f"{own.get(token)} there, and {target.get(token)} in the target. {remedy}"
                )
        elif sizes[0] != sizes[1]:
            raise DraftError(
                f"{self.name} has a vocab_size of {sizes[0]}, and the target {sizes[1]}. {remedy}"
            )
