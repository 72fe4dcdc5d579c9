"""The options of `LLM`, checked before anything is loaded."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from paceline.backends.batch import MAX_TREE_NODES
from paceline.checkpoint.formats import Quantization
from paceline.engine.speculation import DraftSampling
from paceline.errors import OptionError, describe
from paceline.sampling.rejection import RejectionMethod

Method = Literal["dflash", "draft_model", "ngram"]
_Name = Annotated[str, Field(min_length=1)]


class Checked(BaseModel):
    @classmethod
    def check(cls, **given: Any) -> Self:
        try:
            return cls(**given)
        except ValidationError as error:
            raise OptionError(f"Bad options: {describe(error)}.") from None


class _Strict(Checked):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class SpeculativeConfig(_Strict):
    model: _Name | None = None
    method: Method | None = None
    revision: _Name | None = None
    num_speculative_tokens: Annotated[int, Field(ge=1, le=MAX_TREE_NODES - 1)] | None = None
    lookup: bool = True
    draft_sample_method: DraftSampling = "coupled"
    rejection_sample_method: RejectionMethod = "standard"
    bf16_emulation: bool = True

    @property
    def fixed(self) -> bool:
        """Whether it drafts a chain of one length, with no planner."""
        return bool(self.num_speculative_tokens) or self.draft_sample_method == "probabilistic"

    @model_validator(mode="after")
    def _check_rejection(self) -> Self:
        if self.rejection_sample_method == "block" and self.draft_sample_method != "probabilistic":
            raise ValueError(
                "rejection_sample_method 'block' needs draft_sample_method 'probabilistic'"
            )
        return self


class Options(_Strict):
    model: _Name
    draft: _Name
    quantization: Quantization | None
    device: str
    speculative_config: SpeculativeConfig
    tensor_parallel_size: Annotated[int, Field(ge=1, le=64)]
    max_model_len: Annotated[int, Field(ge=2)] | None
    threads: Annotated[int, Field(ge=1, le=1024)] | None
    kv_cache_memory_bytes: Annotated[int, Field(ge=1)] | None
    backend: Literal["auto", "reference", "cpu", "cuda"]
    max_num_seqs: Annotated[int, Field(ge=1, le=1024)]

    @property
    def named_draft(self) -> str:
        """`draft`, or what `speculative_config` gives in its place."""
        config = self.speculative_config
        other = config.model or ("lookup" if config.method == "ngram" else None)
        if other and self.draft not in ("auto", other):
            raise OptionError(
                f"draft is {self.draft!r}, but speculative_config asks for {other!r}. Give one."
            )
        return other or self.draft
