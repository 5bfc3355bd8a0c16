"""Takes over the decoding steps of one `generate` call."""

from typing import Any

import torch
from torch import Tensor

from lowvram.errors import warn
from lowvram.generation.cache import cached_tokens, our_layers, settings_of
from lowvram.replay.drafting import Drafter
from lowvram.replay.learning import Learned, Step
from lowvram.replay.library import Library
from lowvram.replay.nodes import UnsuitedError

_PER_TOKEN = ("input_ids", "position_ids", "token_type_ids")  # the ends of the arguments' names


def as_step(model: Any, inputs: dict[str, Any], cache: Any) -> Step:
    mask_name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    cache_name = next(name for name, value in inputs.items() if value is cache)
    tokens = {name: value for name, value in inputs.items() if name.endswith(_PER_TOKEN) and value is not None}
    others = {name: value for name, value in inputs.items() if name not in (*tokens, mask_name, cache_name)}
    return Step(tokens, inputs.get(mask_name), cache, (mask_name, cache_name), others)


def is_lasting(step: Step) -> bool:
    """Whether a program for it would hold nothing that belongs to one call, as an encoder's output does."""
    return all(
        isinstance(value, int | float | str | None) or (type(value) is dict and not value)
        for value in step.others.values()
    )


class Decoder:
    def __init__(self, library: Library, drafter: Drafter | None) -> None:
        self._library, self.drafter = library, drafter
        self._usual: Learned | None = None
        self._drafting: dict[int, Learned] = {}  # by rows
        self._padded = self._failed = False
        self._ahead: list[tuple[int, Tensor]] = []  # drafted tokens that are in the cache's room, with their logits
        self._length = 0  # of the cache, after the last step

    def step(self, model: Any, inputs: dict[str, Any], cache: Any) -> Any:
        """What the model's forward pass would return. After one UnsuitedError, which changes no cache, it is None."""
        if self._failed or not settings_of(cache) or (inputs.get("inputs_embeds") is not None):
            return None
        self._failed, step = True, as_step(model, inputs, cache)
        if any(tensor.dim() < 2 or tensor.shape[-1] != 1 for tensor in step.tokens.values()) or not step.tokens:
            raise UnsuitedError("its steps take more than one token")
        if self._usual is None:
            if step.mask is not None and (not isinstance(step.mask, Tensor) or step.mask.dim() != 2):
                raise UnsuitedError("it is given a mask of its own")
            self._padded = step.mask is not None and not step.mask.all()  # new tokens are never padding
            self._library = self._library if is_lasting(step) else Library(None)
        step = step if self._padded else step._replace(mask=None)
        usual = self._usual = self._usual or self._library.find(model, step)
        if step.rows > 1 or self._padded or not usual.program.rowwise:
            self.drafter = None
        logits = self._drafted(model, step, self.drafter) if self.drafter else None
        if logits is None:
            logits = self._library.run(usual, step, [cache])
        self._failed = False
        return usual.output(logits=logits, **{usual.cache_key: cache})

    def _drafted(self, model: Any, step: Step, drafter: Drafter) -> Tensor | None:
        """`generate` still chooses every token, one at a time. If it chooses a drafted one, its logits are at hand."""
        token, layers, length = int(step.tokens["input_ids"]), our_layers(step.cache), cached_tokens(step.cache)
        drafter.hear(token)
        expected, self._length = self._length == length, length + 1
        if self._ahead and self._ahead[0][0] == token and expected:
            for layer in (layer for layer in layers if layer.stores):
                layer.begin_token()
                layer.end_token()
            return self._ahead.pop(0)[1]
        self._ahead, draft = [], drafter.draft()
        if not (draft := draft and drafter.draft(min(layer.spare for layer in layers if layer.stores))):
            return None
        ids = step.tokens["input_ids"].new_tensor([token, *draft])[:, None]
        ahead = torch.arange(len(ids), device=ids.device)[:, None]
        tokens = {name: given + ahead * ("position" in name) for name, given in step.tokens.items()}
        step = step._replace(tokens=tokens | {"input_ids": ids})
        try:
            self._drafting[len(ids)] = self._drafting.get(len(ids)) or self._library.find(model, step)
        except UnsuitedError as error:
            self.drafter = None
            warn(f"No tokens are drafted from the prompt, since {error}.")
            return None
        first, *later = self._library.run(self._drafting[len(ids)], step, [step.cache], drafted=True).split(1)
        self._ahead = list(zip(draft, later, strict=True))
        return first
