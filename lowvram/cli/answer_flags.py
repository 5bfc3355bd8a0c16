"""The flags that `run` and `chat` share."""

from typing import Annotated

import typer


def _real(value: float | None) -> float | None:
    if value != value:
        raise typer.BadParameter("It is not a number.")
    return value


Temperature = Annotated[
    float | None, typer.Option(min=0, max=1e6, callback=_real, help="0 is greedy. [default: the model's own]")
]
Seed = Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")]
