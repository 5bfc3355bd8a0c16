"""Run a Hugging Face model that does not fit your GPU: `model = lowvram.load(model_id)`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowvram.errors import LowVramError, LowVramWarning

if TYPE_CHECKING:
    from lowvram.api import advise, load, plan, quantize, register

__all__ = ["LowVramError", "LowVramWarning", "advise", "load", "plan", "quantize", "register"]

# In a checkout, triton_kernels/ and recipes/ stand beside this package and not inside it.
if not (Path(__file__).parent / "triton_kernels").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    """Imports the API on first use: torch and transformers take seconds, which `lowvram --help` must not pay."""
    if name not in __all__:
        raise AttributeError(f"module 'lowvram' has no attribute {name!r}")
    from lowvram import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
