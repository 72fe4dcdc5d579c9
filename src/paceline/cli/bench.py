"""`paceline bench`: speculative against plain decoding, and against other servers."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.options import AsJson, ModelOptions, PromptFile
from paceline.cli.terminal import say, write, writing_to
from paceline.errors import OptionError

if TYPE_CHECKING:
    from paceline.bench.result import Result

_SECONDS_BETWEEN_SAVES = 5  # a save goes over every trial so far


def bench(
    model: ModelOptions,
    prompts: PromptFile = None,
    task: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this task. Repeatable.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the first N prompts.")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(min=2, metavar="N", help="The most tokens in a reply.")
    ] = 128,
    temperature: Annotated[float, typer.Option(help="The same for every engine.")] = 0.0,
    seed: Annotated[int, typer.Option(help="The same for every engine and prompt.")] = 0,
    repeats: Annotated[int, typer.Option(min=1, metavar="N", help="Passes over the prompts.")] = 1,
    streams: Annotated[int, typer.Option(min=1, metavar="N", help="Prompts at once.")] = 1,
    plain: Annotated[bool, typer.Option(help="Also time decoding without the draft.")] = True,
    peer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]URL", help="Also time this OpenAI-compatible server. Repeatable."
        ),
    ] = None,
    peers_only: Annotated[
        bool, typer.Option("--peers-only", help="Load no model: MODEL gives only its tokenizer.")
    ] = False,
    peer_api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="PACELINE_PEER_API_KEY", help="Sent to every peer."),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The JSON file. The chart goes beside it.")
    ] = Path("paceline-bench.json"),
    as_json: AsJson = False,
) -> None:
    """Time speculative against plain decoding, and against other servers."""
    if peers_only and not peer:
        raise OptionError("--peers-only leaves nothing to time. Name each server with --peer URL.")
    if peers_only and model != ModelOptions(model.model):
        raise OptionError(
            "--peers-only loads no model, so options such as --draft, --quantization and "
            "--threads would do nothing. Give them to the servers instead."
        )
    # These bring in PyTorch and matplotlib, which `--help` should not wait for.
    from paceline.bench.benchmark import Benchmark
    from paceline.bench.builtin_prompts import builtin_prompts
    from paceline.bench.output import OutputFiles
    from paceline.bench.records import Sampling
    from paceline.bench.table import progress_line
    from paceline.bench.workload import select_prompts
    from paceline.text.prompt_file import read_prompts

    available = read_prompts(prompts) if prompts else builtin_prompts()
    benchmark = Benchmark(
        select_prompts(available, task or (), limit),
        Sampling(max_tokens, temperature, seed),
        streams=streams,
        repeats=repeats,
        with_plain=plain,
        peers=peer or (),
        peer_api_key=peer_api_key,
    )
    files = OutputFiles(out)
    result, save_at = None, 0.0
    try:
        for result in benchmark.run(model.model, None if peers_only else model.load):
            if time.monotonic() >= save_at:
                files.save_json(result)
                save_at = time.monotonic() + _SECONDS_BETWEEN_SAVES
            say(progress_line(result))
    finally:
        if result is not None:  # a run that was cut short still shows what it measured
            files.save_json(result)
            files.save_chart(result)
            _show(result, as_json)
            say(f"Wrote {files.json_path} and {files.chart_path}.")


def _show(result: "Result", as_json: bool) -> None:
    from rich.console import Console

    from paceline.bench.table import render_table

    if as_json:
        write(result.to_json() + "\n", sys.stdout)
    else:
        with writing_to(sys.stdout):
            Console().print(render_table(result))
