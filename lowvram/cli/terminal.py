"""Printing. Text that a model or a file wrote must not steer the terminal."""

import json
import re
import sys
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters, but for tab and newline, become their escapes."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else ascii(match[0])[1:-1], text)


def write(text: str) -> None:
    """To stdout, at once. What a pipe's encoding cannot hold becomes its escape."""
    encoding = sys.stdout.encoding
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def tell(text: str) -> None:
    """A line on stderr."""
    print(printable(text), file=sys.stderr, flush=True)


def show(result: Any, as_json: bool) -> None:
    """Prints a command's result."""
    write((json.dumps(result, indent=2, default=lambda one: one.to_dict()) if as_json else str(result)) + "\n")
