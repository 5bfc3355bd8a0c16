"""`lowvram chat`."""

import contextlib
import io
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lowvram.cli import answer_flags, flags
from lowvram.cli.terminal import tell, write
from lowvram.errors import LowVramError, OptionError

if TYPE_CHECKING:
    from lowvram.serving.chatting import Chat

_HELP = "Ctrl-C stops an answer. /undo takes back a turn, /clear starts anew, and /exit or Ctrl-D leaves."
_FULL = "The context is full. /clear starts anew, /undo takes back a turn, and --context sets a larger one."


def _lines() -> Iterator[str]:
    if typed := sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # which gives `input` its editing keys
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    while True:
        try:
            yield input(">>> " if typed else "").lstrip("\ufeff").strip()
        except KeyboardInterrupt:
            tell("\n/exit or Ctrl-D leaves.")
        except EOFError:
            write("\n" * typed)
            return


def _turn(conversation: "Chat", line: str) -> None:
    from lowvram.generation.prompts import TooLongError
    from lowvram.serving.request import Finish

    usual = signal.signal(signal.SIGINT, lambda *_: conversation.interrupt())
    try:
        finish = conversation.say(line, write)
        write("\n")
        if finish is None:
            tell("Stopped.")
        elif finish is Finish.LENGTH:
            tell(_FULL if conversation.full else "The answer was cut short at --max-new-tokens.")
    except TooLongError as error:
        tell(
            f"{error} So the message was not sent. {_FULL if conversation.turns else 'Shorten it, or raise --context.'}"
        )
    except LowVramError as error:
        tell(f"Error: {error}")
    finally:
        signal.signal(signal.SIGINT, usual)


@flags.with_loading_flags
def chat(
    model: flags.Model,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer. [default: no limit]")] = None,
    temperature: answer_flags.Temperature = None,
    seed: answer_flags.Seed = None,
    **options: Any,
) -> None:
    """Load a model so that it fits, and talk with it."""
    from lowvram.answering import Speaker
    from lowvram.serving.chatting import Chat
    from lowvram.serving.request import Sampling

    speaker = Speaker(model, options)
    if not speaker.tokenizer.chat_template:
        raise OptionError(
            f"{model} has no chat template. Use its instruct version, or `lowvram run` to continue a text."
        )
    conversation = Chat(speaker.engine(1), system, max_new_tokens, Sampling(temperature, seed=seed))
    tell(_HELP)
    for line in _lines():
        if line in ("/exit", "/quit"):
            break
        if line in ("/clear", "/undo"):
            del conversation.turns[0 if line == "/clear" else -2 :]
            tell(f"Turns in the history: {len(conversation.turns) // 2}.")
        elif line.startswith("/") and line[1:].isalpha():
            tell(_HELP)
        elif line:
            _turn(conversation, line)
