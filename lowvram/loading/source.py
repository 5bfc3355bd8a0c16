"""Where a model's files come from: a folder, or one commit of a Hub repository."""

import contextlib
import difflib
import errno
import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from lowvram.errors import ConfigError, ModelNotFoundError, OptionError, first_line, warn

LARGEST_JSON = 2**26  # bytes; the index of a trillion-parameter model has a quarter of this
ADAPTER_CONFIG, MOST_ADAPTERS = "adapter_config.json", 8


@dataclass(frozen=True)
class HubOptions:
    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path | None  # None on the Hub
    hub: HubOptions
    trust_remote_code: bool = False
    pinned: bool = False  # whether the repository is known to exist, and `hub.revision` is a commit of it
    adapters: tuple["Source", ...] = ()  # that are merged into its weights, in this order

    @classmethod
    def at(cls, model_id: str | os.PathLike[str], hub: HubOptions, trust_remote_code: bool = False) -> "Source":
        """Nothing is downloaded yet."""
        name = os.fspath(model_id)
        path = Path(os.path.expanduser(name))
        if os.path.isfile(path):
            raise ModelNotFoundError(f"{name} is a file. Give the folder that holds config.json and the weights.")
        if os.path.isdir(path):
            return cls(str(path), path, hub, trust_remote_code)
        if _is_hub_id(model_id):
            return cls(name, None, hub, trust_remote_code)
        if "://" in name:
            raise ModelNotFoundError(f"{name} is an address. Give the model's Hub id, as in owner/model.")
        raise ModelNotFoundError(f"There is no folder {name}.{_near_folders(path)}")

    def without_token(self) -> "Source":
        """For a model to keep, which may be pickled and passed on."""
        adapters = tuple(adapter.without_token() for adapter in self.adapters)
        return replace(self, hub=replace(self.hub, token=None), adapters=adapters)

    def pinned_by(self, file: Path) -> "Source":
        return self if self.folder else replace(self, pinned=True, hub=replace(self.hub, revision=file.parent.name))

    @property
    def hub_arguments(self) -> dict[str, Any]:
        return asdict(self.hub)

    @property
    def offline(self) -> bool:
        return self.folder is None and (self.hub.local_files_only or huggingface_hub.is_offline_mode())

    def file(self, name: str, optional: bool = False) -> Path | None:
        """The file on this machine, downloaded if need be. None if the model has no such file.

        An optional file that is not cached counts as absent while the Hub is out of reach.
        """
        if self.folder is not None:
            return path if (path := self.folder / name).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, **self.hub_arguments))
        except hub_errors.LocalEntryNotFoundError as error:
            cause = error.__cause__ or error
            if self.offline or (self.pinned and _status(cause) == 404):  # mirrors do not say what was not found
                return None
            if optional and _status(cause) is None:
                warn(f"The Hub cannot be reached, so only the cached files of {self.name} are used.")
                return None
            raise self._explain(cause, name) from error
        except hub_errors.EntryNotFoundError:
            return None
        except Exception as error:  # the Hub's client raises its HTTP library's errors too
            raise self._explain(error, name) from error

    def _explain(self, error: BaseException, file: str) -> ModelNotFoundError:
        status = _status(error)
        if isinstance(error, hub_errors.GatedRepoError):
            message = (
                f"{self.name} is gated. Ask for access at https://huggingface.co/{self.name}, then log in with "
                "`hf auth login` or pass a token."
            )
        elif isinstance(error, hub_errors.RevisionNotFoundError):
            message = f"{self.name} has no revision {self.hub.revision!r}."
        elif isinstance(error, hub_errors.RepositoryNotFoundError) or status in (401, 403, 404):
            at = f" at revision {self.hub.revision!r}" if self.hub.revision else ""
            message = (
                f"{self.name} is no folder here, and the Hub shows no such model{at} (HTTP {status}). Check the "
                f"spelling; if it is private, log in with `hf auth login`.{_near_folders(Path(self.name))}"
            )
        elif isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
            message = f"{file} of {self.name} cannot be stored: {error}. Pass another cache_dir, or set HF_HOME."
        else:
            message = f"The Hub cannot be reached, and {file} of {self.name} is not in the cache ({first_line(error)})."
        return ModelNotFoundError(message)

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.file(name, optional=True)
        return None if path is None else read_json(path)

    def config_fields(self) -> dict[str, Any]:
        return self.json("config.json") or {}

    def rare_file(self, name: str) -> Path | None:
        """One that most models lack, so that a Hub which is out of reach is not worth a word."""
        with contextlib.suppress(ModelNotFoundError):
            return self.file(name)
        return None


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST_JSON:
            raise ValueError(f"it is larger than {LARGEST_JSON >> 20} MiB")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def _near_folders(path: Path) -> str:
    try:
        names = [entry.name for entry in path.parent.iterdir() if entry.is_dir()]
    except OSError:
        return ""
    close = difflib.get_close_matches(path.name, names, n=1)
    return f" Did you mean the folder {path.parent / close[0]}?" if close else ""


def _is_hub_id(model_id: str | os.PathLike[str]) -> bool:
    if not isinstance(model_id, str) or model_id.startswith("."):
        return False
    try:
        huggingface_hub.utils.validate_repo_id(model_id)
    except hub_errors.HFValidationError:
        return False
    return True


def find_source(
    model_id: str | os.PathLike[str],
    hub: HubOptions,
    trust_remote_code: bool = False,
    adapter: str | os.PathLike[str] | None = None,
) -> Source:
    """A source that has a config.json. On the Hub it is pinned, so that all files come from one commit.

    If `model_id` is an adapter, the source is its base model.
    """
    if not isinstance(model_id, str | os.PathLike) or not os.fspath(model_id).strip():
        raise OptionError(
            f"The model must be a Hub id or a folder, not {model_id!r:.80}. For a model in memory, call "
            "lowvram.quantize."
        )
    adapters = () if adapter is None else (_find_adapter(adapter, replace(hub, revision=None), trust_remote_code),)
    return _find_base(Source.at(model_id, hub, trust_remote_code), adapters)


def _find_adapter(adapter: object, hub: HubOptions, trust_remote_code: bool) -> Source:
    if not isinstance(adapter, str | os.PathLike) or not os.fspath(adapter).strip():
        raise OptionError(f"adapter must be a Hub id or the folder that PEFT saved, not {adapter!r:.80}.")
    source = Source.at(adapter, hub, trust_remote_code)
    if (file := source.file(ADAPTER_CONFIG)) is None:
        raise ModelNotFoundError(f"{source.name} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter.")
    return source.pinned_by(file)


def _has_weights(source: Source) -> bool:
    names = (f"{name}{index}" for index in (".index.json", "") for name in ("model.safetensors", "pytorch_model.bin"))
    return "quantization_config" in source.config_fields() or any(map(source.rare_file, names))


def _find_base(source: Source, adapters: tuple[Source, ...]) -> Source:
    config = source.file("config.json")
    source = source.pinned_by(config) if config else source
    adapter_config = source.rare_file(ADAPTER_CONFIG)
    if config and (not adapter_config or _has_weights(source)):
        if adapter_config and source.name not in (adapter.name for adapter in adapters):
            warn(
                f"{source.name} holds an adapter beside its model. It is merged only if adapter= names the folder too."
            )
        return replace(source, adapters=adapters)
    if adapter_config is None and source.offline:
        raise ModelNotFoundError(
            f"{source.name} is no folder here and is not in the cache, and lowvram is offline (local_files_only or "
            f"HF_HUB_OFFLINE).{_near_folders(Path(source.name))}"
        )
    if adapter_config is None:
        raise ModelNotFoundError(f"{source.name} has no config.json, so it is not a transformers model.")
    fields, remedy = read_json(adapter_config), f"Load the base model, with adapter={source.name!r} (--adapter)."
    base, revision = fields.get("base_model_name_or_path"), fields.get("revision")
    if not isinstance(base, str) or not base.strip() or len(adapters) >= MOST_ADAPTERS:
        raise ModelNotFoundError(f"{source.name} holds an adapter that leads to no base model. {remedy}")
    try:
        below = Source.at(base, replace(source.hub, revision=revision), source.trust_remote_code)
        return _find_base(below, (source.pinned_by(adapter_config), *adapters))
    except ModelNotFoundError as error:
        if adapters or "leads to no" in str(error):
            raise
        raise ModelNotFoundError(f"{source.name} holds an adapter whose base is not found: {error} {remedy}") from error
