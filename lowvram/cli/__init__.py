"""The `lowvram` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import sys
import warnings

import typer

from lowvram.cli import advise, bench, chat, doctor, evaluate, plan, quantize, recipes, run, serve
from lowvram.cli.terminal import printable
from lowvram.errors import LowVramError, LowVramWarning

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for module in (run, chat, serve, plan, advise, recipes, quantize, evaluate, bench, doctor):
    name = module.__name__.rpartition(".")[2]
    app.command("eval" if module is evaluate else name)(getattr(module, name))


@app.callback()
def _about() -> None:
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
