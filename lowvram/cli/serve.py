"""`lowvram serve`."""

import importlib.util
import signal
from typing import Annotated, Any

import typer

from lowvram.cli import flags
from lowvram.cli.terminal import tell
from lowvram.errors import SetUpError

USUAL_BATCH = 8


@flags.with_loading_flags
def serve(
    model: flags.Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="LOWVRAM_API_KEY", help="What clients must send.")] = None,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Serve other machines without a key.")] = False,
    name: Annotated[str | None, typer.Option(help="The model's name for clients. [default: MODEL]")] = None,
    max_requests: Annotated[int, typer.Option(min=1, help="Running and waiting. More get a 429.")] = 128,
    batch: Annotated[
        int | None,
        typer.Option(help=f"Contexts in the pool of cached tokens. [default: what fits, up to {USUAL_BATCH}]"),
    ] = None,
    **options: Any,
) -> None:
    """Load a model so that it fits, and serve it to OpenAI's and Text Generation Inference's clients."""
    from lowvram.serving.address import bind, url_of

    if missing := [name for name in ("fastapi", "uvicorn", "llguidance") if not importlib.util.find_spec(name)]:
        raise SetUpError(f"The server needs {', '.join(missing)}. Install lowvram's extra: pip install '.[serve]'.")
    with bind(host, port, api_key, no_api_key) as listener:
        from lowvram.answering import Speaker
        from lowvram.serving.server import Server, spare_ram

        speaker = Speaker(model, options | {"batch": batch})
        engine = speaker.engine(USUAL_BATCH, spare_ram=spare_ram(len(speaker.tokenizer)))
        server = Server(engine, name or model, api_key, not (api_key or no_api_key), max_requests)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        room = (
            f"{engine.places} requests at once share {engine.pool.size:,} cached tokens, up to {engine.context:,} each"
        )
        server.answer_on(listener, lambda: tell(f"Serving {name or model} at {url_of(listener)} ({room})."))
