"""The `lowvram` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import sys
import warnings
from typing import Annotated

import typer

from lowvram.cli import advise, bench, chat, doctor, evaluate, plan, quantize, recipes, run, serve
from lowvram.cli.terminal import printable
from lowvram.errors import LowVramError, LowVramWarning

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for module in (run, chat, serve, plan, advise, recipes, quantize, evaluate, bench, doctor):
    name = module.__name__.rpartition(".")[2]
    command = getattr(module, name)
    app.command("eval" if module is evaluate else name, short_help=command.__doc__)(command)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import distributions

        print("lowvram", next((found.version for found in distributions(name="lowvram")), "(not installed)"))
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Run a Hugging Face model that does not fit your GPU."""


def main() -> None:
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *where: (
        f"Note: {printable(str(message))}\n" if category is LowVramWarning else usual(message, category, *where)
    )
    try:
        app(prog_name="lowvram")
    except LowVramError as error:
        sys.exit(f"Error: {printable(str(error))}")
