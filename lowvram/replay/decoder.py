"""Takes over the prompt and the decoding steps of one `generate` call."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lowvram.generation.cache import cached_tokens, settings_of
from lowvram.generation.prefill import can_chunk, chunk_of
from lowvram.replay.ahead import Ahead
from lowvram.replay.learning import Learned, Step
from lowvram.replay.library import Library
from lowvram.replay.nodes import UnsuitedError
from lowvram.replay.reading import Part, Reading

_PER_TOKEN = ("input_ids", "position_ids", "token_type_ids")  # the ends of the arguments' names


def as_step(model: Any, inputs: dict[str, Any], cache: Any) -> Step:
    mask_name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
    cache_name = next(name for name, value in inputs.items() if value is cache)
    tokens = {name: value for name, value in inputs.items() if name.endswith(_PER_TOKEN) and value is not None}
    others = {name: value for name, value in inputs.items() if name not in (*tokens, mask_name, cache_name)}
    return Step(tokens, inputs.get(mask_name), cache, (mask_name, cache_name), others)


class Decoder:
    def __init__(self, library: Library, ahead: Ahead | None) -> None:
        self.library, self._ahead = library, ahead
        self._usual: Learned | None = None
        self._padded = self._failed = False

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
            self.library = self.library if step.is_lasting else Library(None)
        step = step if self._padded else step._replace(mask=None)
        usual = self._usual = self._usual or self.library.find(model, step)
        if self._ahead and step.rows == 1 and not self._padded and usual.program.rowwise:
            logits = self._ahead.step(model, self.library, usual, step)
        else:
            logits = self.library.run(usual, step, [cache])
        self._failed = False
        return usual.output(logits=logits, **{usual.cache_key: cache})


class Reader:
    """Takes over the prompt of one `generate` call."""

    def __init__(self, library: Library, chunk_for: Callable[..., int]) -> None:
        """From a cache, the rows and their length, `chunk_for` gives the tokens of each row to read at once."""
        self._library, self._chunk_for = library, chunk_for

    def step(self, model: Any, inputs: dict[str, Any], cache: Any) -> Any:
        """As `Decoder.step`. It is None for a prompt that the model's own code must read."""
        ids = inputs.get("input_ids")
        if ids is None or ids.shape[-1] < 2 or inputs.get("logits_to_keep") != 1 or not can_chunk(model, inputs, cache):
            return None
        if not settings_of(cache) or not 0 <= ids.min() <= ids.max() < model.lowvram_runtime.room.footprint.vocabulary:
            return None
        size, length, step = self._chunk_for(cache, *ids.shape), ids.shape[1], as_step(model, inputs, cache)
        step = step._replace(mask=None) if step.mask is None or step.mask.all() else step
        if not _is_whole(step, length) or not (learned := self._library.find_stretchy(model, step)):
            return None
        reading, size = Reading(learned.program), -(-length // -(-length // size))  # in even chunks
        chunks = (chunk_of(inputs, start, min(start + size, length), length) for start in range(0, length, size))
        steps = (as_step(model, chunk, cache) for chunk in chunks)
        *leading, last = (Part(one.tokens, cache, None if step.mask is None else one.mask) for one in steps)
        for part in leading:
            reading.fill([part])
        return learned.output(logits=reading.read([last]), **{learned.cache_key: cache})


def _is_whole(step: Step, length: int) -> bool:
    """Whether it has an entry for each token, and a mask for the cached ones too."""
    covered = step.mask is None or step.mask.shape[1] == cached_tokens(step.cache) + length
    return covered and all(given.dim() > 1 and given.shape[-1] == length for given in step.tokens.values())
