"""The arguments and flags that several commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Gpus = Annotated[str | None, typer.Option(help='Other cards than those here: 4xA10G, "rtx3090,rtx3060" or none.')]
Ram = Annotated[str | None, typer.Option(help="Other RAM than is free here, as in 64GiB.")]
WithTowers = Annotated[bool, typer.Option("--with-towers", help="Count vision and audio towers, as lowvram.load does.")]

# Options of `load`: each with its type, its default and its help.
_LOADING: dict[str, tuple[Any, Any, str]] = {
    "recipe": (str, "balanced", "balanced, quality, fast, smallest, or the path of a TOML file."),
    "precision": (str, "auto", "auto, none, int8, mixed or int4."),
    "dtype": (str, "auto", "Of activations and unquantized weights: auto, bfloat16, float16 or float32."),
    "context": (int | None, None, "Tokens per sequence. [default: 4096, or the model's limit]"),
    "batch": (int, 1, "Sequences at once."),
    "kv_cache": (str, "auto", "auto, none or int8."),
    "max_memory": (str | None, None, "As in 0=6GiB,cpu=16GiB. A GPU that is left out is not used."),
    "offload_folder": (str | None, None, "A folder that may hold what RAM cannot."),
    "calibration": (str, "auto", "auto for the built-in text, none, or a file of your own text."),
    "adapter": (str | None, None, "A LoRA adapter to merge into the model: a Hub id or a folder."),
    "revision": (str | None, None, "A branch, tag or commit on the Hub."),
    "cache_dir": (str | None, None, "Where downloads are kept."),
    "local_files_only": (bool, False, "Use only what is already downloaded."),
    "trust_remote_code": (bool, False, "Run the Python code in the model's repository."),
}


def with_loading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a flag for each option of `load` that it does not define itself. They arrive in `**options`."""
    signature = inspect.signature(command)
    parameters = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
    for name, (kind, default, text) in _LOADING.items():
        if name not in signature.parameters:
            annotation = Annotated[kind, typer.Option(f"--{name.replace('_', '-')}", help=text)]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {one.name: one.annotation for one in parameters}
    return command
