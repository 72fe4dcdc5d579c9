"""The options that commands share, each declared once.

A command takes a whole group as one parameter, and is registered through `with_option_groups`.
Values are checked by the library, so that both interfaces refuse the same things.
"""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paceline.errors import OptionError
from paceline.parallel.rank import Rank

if TYPE_CHECKING:
    from paceline.llm import LLM
    from paceline.sampling.params import SamplingParams


def _option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


System = Annotated[str | None, _option("A system message to begin with.", metavar="TEXT")]
AsJson = Annotated[bool, _option("Print the result as one JSON object.", "--json")]
PromptFile = Annotated[
    Path | None, _option("JSON Lines, or a prompt a line. Default: built in.", metavar="FILE")
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a GGUF file.")]
Quantization = Annotated[
    str | None, _option("Quantize the model's weights while loading.", metavar="q8_0|q4_0")
]
Device = Annotated[
    str, _option("auto (the default), cpu, cuda or cuda:N.", "--device", metavar="DEVICE")
]
Backend = Annotated[
    str, _option("The model's kernels: auto (the default), reference, cpu or cuda.", metavar="NAME")
]


@dataclass(frozen=True)
class ModelOptions:
    """The arguments of `LLM`."""

    model: Model
    draft: Annotated[
        str,
        _option(
            "auto (the default), none, lookup, built-in, or a draft's hub id or folder.",
            "--draft",
            "--spec-model",
            metavar="DRAFT",
        ),
    ] = "auto"
    spec_tokens: Annotated[
        int | None, _option("Draft a chain of this many tokens in every round.")
    ] = None
    speculative_config: Annotated[
        str | None, _option("Speculation settings, with vLLM's keys.", metavar="JSON")
    ] = None
    quantization: Quantization = None
    device: Device = "auto"
    backend: Backend = "auto"
    threads: Annotated[int | None, _option("CPU threads. Default: every usable core.")] = None
    tensor_parallel_size: Annotated[int, _option("Devices that share the model.")] = 1
    max_model_len: Annotated[
        int | None, _option("The most tokens in a prompt and its reply. Default: the model's.")
    ] = None
    kv_cache_memory_bytes: Annotated[int | None, _option("The size of the KV cache.")] = None
    max_num_seqs: Annotated[int, _option("The most requests that share a step.")] = 32

    def follow_if_not_first(self) -> None:
        """Under torchrun, only rank 0 goes on to read input, take a port and print."""
        if (rank := Rank.of_torchrun(self.tensor_parallel_size)) and not rank.leads:
            from paceline.loading.follower import follow_if_not_first

            follow_if_not_first(self.tensor_parallel_size)

    def llm_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of `LLM`."""
        arguments = dataclasses.asdict(self)
        config = _json_object("--speculative-config", self.speculative_config)
        if (width := arguments.pop("spec_tokens")) is not None:
            config = {"num_speculative_tokens": width} | (config or {})
            if config["num_speculative_tokens"] != width:
                raise OptionError(
                    f"--spec-tokens is {width}, but --speculative-config sets "
                    f"num_speculative_tokens to {config['num_speculative_tokens']!r}. Give one."
                )
        return arguments | {"speculative_config": config}

    def load(self) -> "LLM":
        """Load the model."""
        arguments = self.llm_arguments()
        from paceline.llm import LLM

        return LLM(**arguments)


@dataclass(frozen=True)
class SamplingOptions:
    """The fields of `SamplingParams`. Those left unset follow the model's own defaults."""

    max_tokens: Annotated[int | None, _option("The most tokens in a reply.")] = None
    min_tokens: Annotated[int | None, _option("Do not stop before this many tokens.")] = None
    temperature: Annotated[float | None, _option("0 always takes the likeliest token.")] = None
    top_p: Annotated[
        float | None, _option("Sample from the likeliest tokens that hold this probability.")
    ] = None
    top_k: Annotated[int | None, _option("Sample from this many likeliest tokens.")] = None
    min_p: Annotated[
        float | None, _option("Drop tokens below this share of the best one's probability.")
    ] = None
    seed: Annotated[int | None, _option("The same seed gives the same text.")] = None
    stop: Annotated[
        list[str] | None, _option("End the reply before this text. Repeatable.", metavar="TEXT")
    ] = None
    stop_token_ids: Annotated[
        list[int] | None, _option("End the reply at this token. Repeatable.", metavar="ID")
    ] = None
    ignore_eos: Annotated[bool | None, _option("Go on past the end token.", "--ignore-eos")] = None
    repetition_penalty: Annotated[
        float | None, _option("Above 1, discourage the tokens of the prompt and the reply.")
    ] = None
    presence_penalty: Annotated[
        float | None, _option("Lower the logit of each token that is already in the reply.")
    ] = None
    frequency_penalty: Annotated[
        float | None, _option("Lower a token's logit for each time that it is in the reply.")
    ] = None
    logit_bias: Annotated[
        str | None, _option('Add to logits, by token id: {"42": -5}.', metavar="JSON")
    ] = None
    logprobs: Annotated[
        int | None, _option("With --json, give log-probabilities of this many alternatives.")
    ] = None
    prompt_logprobs: Annotated[int | None, _option("The same for the prompt's tokens.")] = None
    structured_outputs: Annotated[
        str | None, _option('The form of the reply: {"choice": ["yes", "no"]}.', metavar="JSON")
    ] = None
    json_schema: Annotated[
        str | None, _option("Reply with JSON that fits this schema.", metavar="JSON")
    ] = None
    regex: Annotated[
        str | None, _option("Reply with text that matches this.", metavar="PATTERN")
    ] = None

    def params(self) -> "SamplingParams":
        """Return the checked parameters."""
        fields = dataclasses.asdict(self)
        fields["logit_bias"] = _json_object("--logit-bias", self.logit_bias)
        del fields["json_schema"], fields["regex"]
        fields["structured_outputs"] = self._structure()
        from paceline.sampling.params import SamplingParams

        return SamplingParams(**fields)

    def _structure(self) -> dict[str, Any] | None:
        given = [_json_object("--structured-outputs", self.structured_outputs)]
        if self.json_schema is not None:
            given.append({"json": _json_object("--json-schema", self.json_schema)})
        if self.regex is not None:
            given.append({"regex": self.regex})
        structures = [structure for structure in given if structure is not None]
        if len(structures) > 1:
            raise OptionError("Give only one of --structured-outputs, --json-schema and --regex.")
        return structures[0] if structures else None


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each dataclass parameter of a command as that class's fields."""
    parameters = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }
    flat: list[inspect.Parameter] = []
    for name, parameter in parameters.items():
        flat += (
            inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]
        )

    @functools.wraps(command)
    def run(**values: Any) -> None:
        gathered = {
            name: group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        for options in gathered.values():
            if isinstance(options, ModelOptions):
                options.follow_if_not_first()
        command(**gathered, **values)

    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flat]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def _json_object(option: str, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(
            f"{option} is {text!r}, which is not valid JSON ({error}). Put double quotes around "
            'the keys, and single quotes around the whole object. For a file, give "$(cat FILE)".'
        ) from error
    if not isinstance(value, dict):
        raise OptionError(f"{option} is {text!r}, but should be a JSON object, in braces.")
    return value
