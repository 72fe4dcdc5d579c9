"""Each kind of draft: whether it fits the target, what it takes, and how it is put to work."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self, TypeAlias

from paceline.backends.base import Backend, Limits
from paceline.backends.batch import MAX_TREE_NODES
from paceline.checkpoint.formats import BLOCK, Quantization, bytes_per_weight
from paceline.checkpoint.source import Checkpoint
from paceline.drafting.base import Drafter
from paceline.drafting.dflash import DFlashDrafter
from paceline.drafting.small_model import SmallModelDrafter
from paceline.engine.target import TapReader
from paceline.errors import DraftError, OptionError
from paceline.loading.draft_heads import COMPACT, HeadPlan, borrowed_head, own_head
from paceline.loading.options import SpeculativeConfig
from paceline.models.cache import Cache
from paceline.models.config import DecoderConfig, LayerConfig
from paceline.models.decoder import Decoder
from paceline.models.decoder_weights import decoder_weights
from paceline.models.dflash import DFlash
from paceline.models.dflash_weights import dflash_weights
from paceline.models.weights import HEAD, Weights
from paceline.parallel.exchange import Exchange
from paceline.parallel.splitting import Share
from paceline.text.tokenizer import Tokenizer

DEFAULT_WIDTH = 4  # of a fixed chain, for a draft that has no block

OnMatrix: TypeAlias = Callable[[], object]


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

    def beside(self, target: Weights[Decoder]) -> Self:
        """The same draft, for the target in another format."""

    def split(self, exchange: Exchange) -> None:
        """Keeps this rank's part, as the target has."""

    def device_bytes(self) -> int: ...

    def build(
        self, backend: Backend, cache: Cache, limits: Limits, on_matrix: OnMatrix
    ) -> Built: ...


def _quantizable(weights: Weights[Decoder] | Weights[DFlash]) -> bool:
    return all(source.shape[1] % BLOCK == 0 for source in weights.matrices.values())


def _set_format(
    weights: Weights[Decoder] | Weights[DFlash], quantization: Quantization | None, setting: Setting
) -> None:
    """A matrix that is stored quantized is rounded again only if that makes it smaller."""
    weights.set_format(quantization, setting.config.bf16_emulation, requantize=True)
    for name, source in weights.matrices.items():
        stored = bytes_per_weight(source.dtype, source.stored_format)
        if stored <= bytes_per_weight(source.dtype, source.format):
            weights.matrices[name] = replace(source, quantization=None)


def _check_layers(config: DecoderConfig, name: str) -> None:
    """Refuse one whose cache is not simply every layer's keys for every token."""
    if config.is_recurrent or any(config.windows):
        raise DraftError(
            f"{name} has {'recurrent' if config.is_recurrent else 'sliding'} layers, and a small "
            "model can draft only if all its layers are full attention. Use a DFlash draft, or "
            "draft='lookup'."
        )


class DFlashDraft:
    def __init__(self, checkpoint: Checkpoint, setting: Setting) -> None:
        self.setting, self.name = setting, checkpoint.name
        target, backend, fixed = setting.target, setting.backend, setting.config.fixed
        self.weights = dflash_weights(checkpoint, target.model.config)
        # A fixed chain is the published algorithm. The planner's draft need only be near it.
        quantization = target.matrices[HEAD].quantization
        packed_target = any(source.stored_format for source in target.matrices.values())
        if not fixed and (backend.device.type == "cpu" or packed_target):
            quantization = "q8_0" if _quantizable(self.weights) else None
        _set_format(self.weights, quantization, setting)
        owner = self.weights if HEAD in self.weights.matrices else target
        if fixed:
            self.head = HeadPlan(owner)
        else:
            self.head = borrowed_head(target, backend) if owner is target else own_head(owner)

        config = self.weights.model.config
        self.config: LayerConfig = config
        self.kind = "DFlash2" if config.is_dflash2 else "DFlash"
        whole_block = config.block_size - config.first_guessing_row
        self.width = min(setting.config.num_speculative_tokens or whole_block, MAX_TREE_NODES - 1)
        self.matrices = len(self.weights.matrices)

    def beside(self, target: Weights[Decoder]) -> Self:
        return type(self)(self.weights.checkpoint, replace(self.setting, target=target))

    def split(self, exchange: Exchange) -> None:
        with suppress(OptionError):  # with too few heads to share, every rank holds all its layers
            Share(self.weights, exchange.rank).apply(exchange)
        self.config = self.weights.model.config
        if self.head.owner is self.setting.target:
            self.head = replace(self.head, exchange=exchange)

    def device_bytes(self) -> int:
        backend = self.setting.backend
        return self.weights.device_bytes(backend) + self.head.extra_bytes(backend)

    def build(self, backend: Backend, cache: Cache, limits: Limits, on_matrix: OnMatrix) -> Built:
        target, model = self.setting.target, self.weights.load(backend, on_matrix)
        embedding = model.embed_tokens.weight if model.embed_tokens else target.model.embedding
        head = self.head.build(backend)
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
        _check_layers(self.weights.model.config, self.name)
        self._check_vocabulary(Tokenizer(checkpoint))
        compact = not setting.config.fixed and _quantizable(self.weights)
        quantization = COMPACT if compact else setting.target.matrices[HEAD].quantization
        _set_format(self.weights, quantization, setting)
        self.head = own_head(self.weights) if compact else None
        self.width = setting.config.num_speculative_tokens or DEFAULT_WIDTH
        self.matrices = len(self.weights.matrices)

    def beside(self, target: Weights[Decoder]) -> Self:
        return type(self)(self.weights.checkpoint, replace(self.setting, target=target))

    def split(self, exchange: Exchange) -> None:
        """Every rank holds all of it: its many thin layers would spend their time on exchanges."""

    def device_bytes(self) -> int:
        backend = self.setting.backend
        for_head = self.head.extra_bytes(backend) if self.head else 0
        return self.weights.device_bytes(backend) + for_head

    def build(self, backend: Backend, cache: Cache, limits: Limits, on_matrix: OnMatrix) -> Built:
        vocabulary = self.setting.target.model.config.vocab_size
        model = self.weights.load(backend, on_matrix)
        head = self.head.build(backend) if self.head else None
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
