"""PEFT and safetensors have no hook for other libraries' weights, so a packed weight asks who calls."""

import inspect


def called_by(package: str, *words: str) -> bool:
    """Whether a function of the package, whose qualified name has one of the words, is under way."""
    frame = inspect.currentframe()
    while frame:
        inside = str(frame.f_globals.get("__name__")).startswith(f"{package}.")
        if inside and any(word in frame.f_code.co_qualname for word in words):
            return True
        frame = frame.f_back
    return False
