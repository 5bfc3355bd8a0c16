"""`lowvram run`."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from lowvram.cli import answer_flags, flags
from lowvram.cli.terminal import tell, write
from lowvram.errors import warn

Prompt = Annotated[
    str | None, typer.Argument(metavar="[PROMPT]", help="A message, or text to continue. - reads stdin.")
]


@flags.with_loading_flags
def run(
    model: flags.Model,
    prompt: Prompt = None,
    source: Annotated[Path | None, typer.Option("--input", help="JSON lines with `prompt` or `messages`.")] = None,
    output: Annotated[Path | None, typer.Option(help="Where those rows go, with their answers.")] = None,
    output_field: Annotated[str, typer.Option(help="The name of a row's answer.")] = "text",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the result of another job.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, max=2**30, help="The longest answer.")] = 512,
    temperature: answer_flags.Temperature = None,
    seed: answer_flags.Seed = None,
    batch: Annotated[int | None, typer.Option(help="Rows at once. [default: what fits, up to 16]")] = None,
    **options: Any,
) -> None:
    """Load a model so that it fits, and stream its answer to a prompt, or answer a file of prompts."""
    options["batch"] = batch
    if prompt is not None and not (source or output):
        from lowvram.answering import answer

        if prompt == "-":
            prompt = sys.stdin.buffer.read().decode("utf-8-sig", errors="surrogateescape")
        ended = answer(model, prompt, write, max_new_tokens, temperature, seed, **options)
        write("\n")
        if not ended:
            warn("The answer was cut short at --max-new-tokens, or at the end of the context.")
    elif prompt is None and source and output:
        if output_field == "error":
            raise typer.BadParameter("`error` is the field of a row that fails.", param_hint="--output-field")
        from lowvram.jobs.job import run_job
        from lowvram.jobs.worker import Answering

        how = Answering(max_new_tokens, temperature, seed, output_field)
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # which is how a launcher stops its processes
        try:
            run_job(model, source.expanduser(), output.expanduser(), how, overwrite, tell, options)
        finally:
            signal.signal(signal.SIGTERM, usual)
    else:
        raise typer.BadParameter("Give either a PROMPT, or both --input and --output. For a talk, use `lowvram chat`.")
