"""`lowvram quantize`."""

from typing import Annotated, Any

import typer

from lowvram.cli import flags
from lowvram.cli.terminal import show


@flags.with_loading_flags
def quantize(
    model: flags.Model,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to save in.")],
    max_shard_size: Annotated[str, typer.Option(help="The most for one file.")] = "4GB",
    text_only: Annotated[bool, typer.Option("--text-only", help="Leave out vision and audio towers.")] = False,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Quantize a model once and save it, so that later loads only read it. It may be larger than RAM."""
    from lowvram.quantizing import quantize_to

    show(quantize_to(model, out, max_shard_size, text_only=text_only, **options), as_json)
