"""`lowvram bench`."""

from typing import Annotated, Any

import typer

from lowvram.cli import flags
from lowvram.cli.terminal import show


@flags.with_loading_flags
def bench(
    model: flags.Model,
    prompt_tokens: Annotated[int, typer.Option(help="The length of the timed prompt.")] = 512,
    new_tokens: Annotated[int, typer.Option(help="Tokens to decode, after a short prompt.")] = 64,
    rounds: Annotated[int, typer.Option(help="The figures are medians of this many.")] = 3,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Read only the model's config.")] = False,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Time a model here: its load, memory, prompts and decoding, beside the plan and the memory's speed."""
    from lowvram import benching

    show(benching.bench(model, prompt_tokens, new_tokens, rounds, random_weights=random_weights, **options), as_json)
