"""PEFT has no hook for other libraries' weights, so a packed weight asks whether it is PEFT that calls."""

import inspect


def called_by_peft(*words: str) -> bool:
    """Whether a function of PEFT's, whose qualified name has one of the words, is under way."""
    frame = inspect.currentframe()
    while frame:
        if str(frame.f_globals.get("__name__")).startswith("peft.") and any(
            w in frame.f_code.co_qualname for w in words
        ):
            return True
        frame = frame.f_back
    return False
