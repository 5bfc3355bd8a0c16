"""Adding a LoRA adapter to tensors that have not been read yet, so that the sum is what gets quantized."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lowvram.errors import CheckpointError, OptionError, some_of
from lowvram.loading.adapter import Adapter, own_name
from lowvram.loading.binding import assign
from lowvram.loading.deferred import Box, Coding, Deferred
from lowvram.planning.provenance import Provenance

_PART = re.compile(
    r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)(?:\.weight)?(\.bias)?"
)

Parts = dict[str, Deferred]  # of one module's adapter, by kind


def _derived(base: Tensor, read: Callable[[Tensor, Box], Tensor]) -> Deferred:
    """`read` is given the base's whole rows in float32, which it may change, and the box of those rows."""
    coding = base.coding if isinstance(base, Deferred) else Coding()
    if (prior := coding.prior) is not None:
        # Rounding to the grid that the weights are on takes a small change back. Others' int8 grids are not ours.
        same_grid = prior.exact and (coding.saved is not None or prior.format != "int8")
        prior = replace(prior.off_grid(), undone_by=prior.format if same_grid else prior.undone_by)

    def read_box(box: Box) -> Tensor:
        rows = (*box[:-1], slice(0, base.shape[-1]))
        values = base.read(rows) if isinstance(base, Deferred) else base[rows]
        return read(values.to(torch.float32, copy=True), rows)[..., box[-1]]

    return Deferred(base.shape, base.dtype, read_box, getattr(base, "origin", "a new tensor"), Coding(prior))


def _low_rank(base: Tensor, a: Deferred, b: Deferred, scale: float, magnitude: Deferred | None = None) -> Deferred:
    """base [n, k] + scale * b [n, r] @ a [r, k]. DoRA then gives each row the length that it has learned."""

    def read(values: Tensor, rows: Box) -> Tensor:
        values.addmm_(b.read(rows[:1]).float(), a.read().float(), alpha=scale)
        if magnitude is not None:
            values *= (magnitude.read(rows[:1]).float() / values.norm(dim=1).clamp_min(1e-30))[:, None]
        return values

    return _derived(base, read)


def _low_rank_stack(base: Tensor, a: Deferred, b: Deferred, scale: float) -> Deferred:
    """base [experts, n, k]. PEFT holds a as [experts, r, k] and b as [n, r, experts], each flattened to a matrix."""
    rank = len(a) // len(base)

    def read(values: Tensor, rows: Box) -> Tensor:
        left = b.read(rows[1:2]).float().unflatten(1, (rank, -1))[..., rows[0]].permute(2, 0, 1)
        right = a.read((slice(rows[0].start * rank, rows[0].stop * rank),)).float().unflatten(0, (-1, rank))
        return values.baddbmm_(left, right, alpha=scale)

    return _derived(base, read)


def _with_rows(base: Tensor, tokens: list[int], new: Deferred) -> Deferred:
    def read(values: Tensor, rows: Box) -> Tensor:
        places = torch.tensor(tokens) - rows[0].start
        if (inside := (places >= 0) & (places < len(values))).any():
            values[places[inside]] = new.read().float()[inside]
        return values

    return _derived(base, read)


def _may_stand_for(key: str, name: str) -> bool:
    """A checkpoint may order or prefix a name's words otherwise, and within a layer rename them."""
    stored, own = key.split("."), name.split(".")
    alike = any(map(str.isdigit, own)) or set(stored) <= set(own) or set(own) <= set(stored)
    return alike and stored[-2:] == own[-2:]


class Changes:
    """What one adapter does to a model. Each of its tensors is used, or the load is refused."""

    def __init__(self, adapter: Adapter, tensors: dict[str, Deferred]) -> None:
        self.adapter, self.whole, self.modules = adapter, dict[str, Deferred](), dict[str, Parts]()
        for key, tensor in tensors.items():
            if match := _PART.fullmatch(key.removeprefix("base_model.model.")):
                kind = match[2].replace("embedding_", "") + (match[3] or "")
                self.modules.setdefault(match[1].removesuffix(".token_adapter"), {})[kind] = tensor
            elif ".original_module." not in key:
                self.whole[own_name(key)] = tensor

    def _misfit(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self.adapter.name} does not fit this model: {what}. Check its base model."
        )

    def before_binding(
        self, tensors: dict[str, Deferred], exact: dict[str, Deferred], skeleton: Any
    ) -> tuple[dict[str, Deferred], dict[str, Deferred]]:
        """Brings in a new head or vocabulary, and merges what goes by the names of an older transformers."""
        tensors, own, modules = dict(tensors), skeleton.state_dict(), dict(skeleton.named_modules())
        prefix = f"{skeleton.base_model_prefix}."
        for name, new in self.whole.items():
            if name in own and own[name].shape != new.shape:
                raise self._misfit(f"{name} is {list(new.shape)} there, and {list(own[name].shape)} here")
            stored = [key for key in tensors if _may_stand_for(key, name)]
            if name in own and not any(tensors[key].shape == new.shape for key in stored):
                tensors |= dict.fromkeys(stored or [name], new)
        for path in [path for path in self.modules if own_name(f"{path}.")[:-1] not in modules]:
            keys = (f"{at}.weight" for at in (path, prefix + path, path.removeprefix(prefix)))
            if key := next((key for key in keys if key in tensors), None):
                tensors[key] = self._merged(path, tensors[key], self.modules.pop(path), flipped=False)
        for name in [name for name in self.whole if name not in own and name in tensors]:
            tensors[name] = self.whole.pop(name)
        return tensors, {name: tensor for name, tensor in exact.items() if tensors.get(name) is tensor}

    def merge_into(self, model: Any) -> None:
        before = model.state_dict(keep_vars=True)
        now: dict[str, Tensor] = dict(before)
        left_out = tuple(f"{path}." for path, module in model.named_modules() if type(module).__name__ == "LeftOut")
        unknown = {name for name in self.whole if name not in before}
        now |= {name: tensor for name, tensor in self.whole.items() if name in before}
        for wrapped, parts in self.modules.items():
            path = own_name(f"{wrapped}.")[:-1]
            if f"{path}.weight" in now:
                now |= self._for_module(model, path, parts, now)
            elif name := self._targeted(path, wrapped, now):
                now[name] = self._for_stack(model.get_submodule(path), name, parts, now[name])
            else:
                unknown.add(path)
        if unknown := {name for name in unknown if not name.startswith(left_out)}:
            raise self._misfit(f"it has no {some_of(unknown)}")
        self._settle_ties(model, before, now)

    def _for_module(self, model: Any, path: str, parts: Parts, now: dict[str, Tensor]) -> dict[str, Tensor]:
        name, module = f"{path}.weight", model.get_submodule(path)
        if (rows := parts.get("trainable_tokens_delta")) is not None:
            tokens = self.adapter.settings.get("trainable_token_indices")
            if isinstance(tokens, dict):
                tokens = next((found for key, found in tokens.items() if path.endswith(key)), None)
            if not isinstance(tokens, list) or rows.shape != (len(tokens), now[name].shape[1]):
                raise self._misfit(f"trainable_token_indices does not describe the rows that it has for {path}")
            if not all(0 <= token < len(now[name]) for token in tokens):
                raise self._misfit(f"it trains tokens that {path} does not have")
            new, old = _with_rows(now[name], tokens, rows), module.weight  # PEFT has a tied head follow
            return {key: new for key, w in model.state_dict(keep_vars=True).items() if w is old}
        found = {name: self._merged(path, now[name], parts, flipped=isinstance(module, Conv1D | nn.Embedding))}
        if (bias := parts.get("lora_B.bias")) is not None:
            if f"{path}.bias" not in now:
                raise self._misfit(f"it adds to a bias that {path} does not have")
            scale = self.adapter.scaling(path, len(parts["lora_A"]))
            found[f"{path}.bias"] = _derived(now[f"{path}.bias"], lambda old, _: old + scale * bias.read().float())
        return found

    def _pair(self, path: str, parts: Parts) -> tuple[Deferred, Deferred]:
        a, b = parts.get("lora_A"), parts.get("lora_B")
        if a is None or b is None or a.dim() < 2 or b.dim() < 2 or not 0 < len(a) == b.shape[1]:
            raise CheckpointError(f"{self.adapter.file} is damaged: lora_A and lora_B of {path} are not a pair.")
        return a, b

    def _merged(self, path: str, base: Tensor, parts: Parts, flipped: bool) -> Any:
        """`flipped`: whether the weight is stored as [inputs, outputs]."""
        (a, b), magnitude = self._pair(path, parts), parts.get("lora_magnitude_vector")
        matrix, scale = base.mT if flipped else base, self.adapter.scaling(path, len(a))
        if matrix.shape != (len(b), *a.shape[1:]):
            raise self._misfit(f"{path} is {[len(b), *a.shape[1:]]} there, and {list(matrix.shape)} here")
        if base.dim() > 2:  # a convolution
            flat: list[Any] = [part.flatten(1) for part in (base, a, b)]
            return _low_rank(flat[0], flat[1], flat[2], scale, _flat(magnitude)).view(base.shape)
        if flipped and magnitude is None:  # so that an embedding is still read by rows
            return _low_rank(base, b.mT, a.mT, scale)  # type: ignore[arg-type]
        merged = _low_rank(matrix, a, b, scale, magnitude)
        return merged.mT if flipped else merged

    def _targeted(self, path: str, wrapped: str, now: dict[str, Tensor]) -> str | None:
        """Each of a module's targeted parameters has a wrapper of its own, and the first has the innermost."""
        targets = self.adapter.settings.get("target_parameters") or ()
        own = (name for name in now if name.rpartition(".")[0] == path)
        names = [name for name in own if any(f".{name}".endswith(f".{target}") for target in targets)]
        depth = wrapped.count(".base_layer")
        return names[-1 - depth] if depth < len(names) and now[names[-1 - depth]].dim() == 3 else None

    def _for_stack(self, module: Any, name: str, parts: Parts, base: Tensor) -> Tensor:
        a, b = self._pair(name, parts)
        scale, transposed = (
            self.adapter.scaling(name, max(1, len(a) // len(base))),
            getattr(module, "is_transposed", False),
        )
        for flipped in (transposed, not transposed):  # older releases of PEFT took every stack for transposed
            if (stack := base.mT if flipped else base).shape[1:] == (len(b), a.shape[1]) and len(a) % len(base) == 0:
                merged = _low_rank_stack(stack, a, b, scale)
                return merged.mT if flipped else merged
        raise self._misfit(f"its matrices for {name} are for other experts")

    @staticmethod
    def _settle_ties(model: Any, before: dict[str, Tensor], now: dict[str, Tensor]) -> None:
        """An adapter on a tied head leaves the embedding alone, so they stay tied only if they are still equal."""
        groups: dict[int, list[str]] = {}
        for name, tensor in before.items():
            groups.setdefault(id(tensor), []).append(name)
        for names in (names for names in groups.values() if any(now[name] is not before[name] for name in names)):
            for index, name in enumerate(names):
                now[name] = next((now[n] for n in names[:index] if torch.equal(now[n], now[name])), now[name])
            if len({id(now[name]) for name in names}) > 1 and not model.config.is_encoder_decoder:
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
            assign(model, {name: now[name] for name in names})


def _flat(tensor: Any) -> Any:
    return None if tensor is None else tensor.flatten()


def check_merges(provenance: Provenance, formats: Mapping[str, str]) -> None:
    if undone := [name for name, prior in provenance.priors.items() if prior.undone_by == formats.get(name, "")]:
        raise OptionError(
            f"The base model holds {some_of(undone, 1)} as {formats[undone[0]]} already, and rounding to that again "
            "would undo most of the adapter. Pass the float model with adapter=, or a higher precision; or run it "
            "unmerged: PeftModel.from_pretrained(lowvram.load(base), adapter)."
        )
