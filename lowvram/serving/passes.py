"""The engine's two kinds of pass through a model: parts of prompts, and one token for each of many sequences."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from lowvram.errors import OptionError
from lowvram.generation import crowd
from lowvram.planning.tracing import cache_argument
from lowvram.serving.pool import Lease


class Passes:
    def __init__(self, model: Any) -> None:
        self.model, runtime = model, model.lowvram_runtime
        if not any(unit.cached or unit.state for unit in runtime.room.footprint.units):
            raise self._unsuited()
        self.divides: bool = runtime.chunked  # whether a prompt can be read in parts, and so after a cached prefix
        self._argument = cache_argument(model)
        self._last_only = (
            {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        )
        rotary = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
        # Past this length, Phi-3 and its like rotate all keys with other frequencies.
        self.turning_point: int | None = None
        if rotary.get("rope_type") == "longrope":
            self.turning_point = rotary["original_max_position_embeddings"]

    def _unsuited(self) -> OptionError:
        return OptionError(
            f"{type(self.model).__name__} keeps no cache of transformers' usual kind, so it cannot be served, chatted "
            "with or given a file of prompts. `lowvram run MODEL PROMPT` and `generate` work."
        )

    def _ids(self, tokens: list[int]) -> Tensor:
        return torch.tensor([tokens], device=self.model.device)

    def history(self, prompt: list[int]) -> list[int]:
        """What the first new token follows."""
        return prompt

    def read(self, lease: Lease, tokens: list[int], all_logits: bool) -> Tensor:
        """[tokens, vocabulary], or only the last row."""
        ids = self._ids(tokens)
        given = {self._argument: lease.cache} | ({} if all_logits else self._last_only)
        output = self.model(input_ids=ids, use_cache=True, **given)
        if not any(value is lease.cache for value in output.values()):
            raise self._unsuited()
        return output.logits[0]

    def read_together(self, leases: list[Lease], prompts: list[list[int]]) -> Tensor | None:
        """The last row of each, or None where they must be read one by one."""
        return crowd.read(self.model, prompts, [lease.cache for lease in leases]) if self.divides else None

    def step(self, leases: list[Lease], tokens: list[int]) -> Tensor:
        return crowd.step(self.model, tokens, [lease.cache for lease in leases])


class EncoderDecoderPasses(Passes):
    """Each sequence has its own encoder output, so a step takes only one."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.divides = False

    def history(self, prompt: list[int]) -> list[int]:
        config = self.model.generation_config
        return [config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id]

    def read(self, lease: Lease, tokens: list[int], all_logits: bool) -> Tensor:
        lease.encoded = self.model.get_encoder()(input_ids=self._ids(tokens))
        crossed = DynamicCache(config=self.model.config.get_text_config(decoder=True))
        lease.cache = EncoderDecoderCache(lease.cache, crossed)
        return self.step([lease], self.history(tokens))

    def step(self, leases: list[Lease], tokens: list[int]) -> Tensor:
        (lease,) = leases
        given = {"encoder_outputs": lease.encoded, self._argument: lease.cache}
        return self.model(decoder_input_ids=self._ids(tokens), use_cache=True, **given).logits[:, -1]
