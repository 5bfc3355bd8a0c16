"""The hooks through which plain `generate` gets our cache, chunked prompts, replayed steps and the guards."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache

from lowvram.bound import Bound
from lowvram.errors import warn
from lowvram.generation import attention, nucleus, prefill
from lowvram.generation.cache import Settings, adopt, cached_tokens, decoder_cache, settings_of
from lowvram.generation.decoding import Decoding
from lowvram.generation.guards import Room, check_files, check_logits
from lowvram.generation.recycling import recycle_for
from lowvram.loading.placement import moved
from lowvram.planning.footprint import Footprint
from lowvram.planning.plan import Plan
from lowvram.planning.tracing import cache_argument
from lowvram.replay.decoder import Reader
from lowvram.replay.nodes import UnsuitedError
from lowvram.weights.backends import forced_backend

DECODER = "lowvram_decoder"  # travels among `generate`'s arguments for the model, and so ends with the call
_ONE_TOKEN_A_STEP = ("greedy_search", "sample", "beam_search", "beam_sample")


def _cache_in(arguments: dict[str, Any]) -> Any:
    return next((value for value in arguments.values() if isinstance(value, Cache)), None)


def _reorder_decoder(cache: Any, beams: Tensor) -> Any:
    """As a model's `_reorder_cache`. A prompt's beams all have the same keys and values of the encoder's."""
    decoder_cache(cache).reorder_cache(beams)
    return cache


class Runtime:
    """It holds no reference to the model, which is handed to each of its methods."""

    def __init__(self, footprint: Footprint, plan: Plan) -> None:
        self.plan, self.room, self.chunked = plan, Room(footprint, plan), footprint.chunked
        self.decoding = Decoding(self.room)

    def _adopt(self, model: Any, cache: Any, tokens: int) -> None:
        narrow = model.dtype  # which a cast since the load may have changed
        if narrow == self.plan.torch_dtype and forced_backend() != "torch":
            narrow = getattr(torch, self.plan.cache_dtype)
        config = model.config.get_text_config(decoder=True)
        lazy = config._attn_implementation == attention.NAME
        adopt(cache, config, Settings(tokens, self.plan.kv_cache == "int8", narrow, lazy))

    def new_cache(self, model: Any, tokens: int) -> dict[str, Any]:
        """As an argument of the model."""
        cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        self._adopt(model, cache, tokens)
        return {cache_argument(model): cache}

    def prepare_cache(
        self, model: Any, config: Any, arguments: dict[str, Any], mode: Any, batch: int, longest: int
    ) -> Any:
        """In place of `_prepare_cache_for_generation`."""
        result = type(model)._prepare_cache_for_generation(model, config, arguments, mode, batch, longest)
        cache, prompt = _cache_in(arguments), config.max_length - (config.max_new_tokens or 0)
        # Where only new tokens are given beside a cache, transformers' lengths leave the cached ones out.
        masked = getattr(config, "_mask_length", None) or getattr(arguments.get("attention_mask"), "shape", [0])[-1]
        tokens = max(
            longest, config.max_length - 1 + (0 if model.config.is_encoder_decoder else max(0, masked - prompt))
        )
        if cache is not None:
            self._adopt(model, cache, tokens)
        if (settings := settings_of(cache)) and mode in _ONE_TOKEN_A_STEP:
            arguments[DECODER] = None
        if settings is None:
            if cache is not None and self.plan.kv_cache == "int8":
                warn(f"The {type(cache).__name__} that was asked for takes the place of the planned int8 cache.")
            plain = Room(
                self.room.footprint, self.plan, replace(self.plan, kv_cache="none", cache_dtype=self.plan.dtype)
            )
            rows = batch * max(config.num_beams or 1, config.num_return_sequences or 1)
            plain.chunk_for(rows, tokens if cache is None else min(prompt, tokens), tokens, 0, divisible=False)
        return result

    def prefill(
        self, model: Any, ids: Tensor, config: Any, arguments: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """In place of `_prefill`."""
        cache, decoder = _cache_in(arguments), None
        if DECODER in arguments and (settings := settings_of(cache)):
            decoder = self.decoding.decoder(model, config, ids, settings.tokens)
            if library := self.decoding.for_prompt(model, ids, decoder):
                arguments[DECODER] = Reader(library, self._chunk_for)
        output = type(model)._prefill(model, ids, config, arguments, *args, **kwargs)
        if DECODER in arguments:
            arguments[DECODER] = decoder if _cache_in(output) is cache else None
        return output

    def processors(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """In place of `_get_logits_processor`."""
        found = type(model)._get_logits_processor(model, *args, **kwargs)
        return type(found)(map(nucleus.quicker, found))

    def call(self, model: Any, *args: Any, **inputs: Any) -> Any:
        """In place of `_call_impl`, which runs the hooks and the forward pass."""
        decoder = inputs.pop(DECODER, None)
        if decoder:
            check_files(model)
        try:
            output = decoder.step(model, inputs, _cache_in(inputs)) if decoder and not args else None
        except UnsuitedError as error:
            self.decoding.fall_back(model, str(error))
            output = None
        if output is None:
            return type(model)._call_impl(model, *args, **inputs)
        check_logits(output.logits, self.plan, model)
        return output

    def apply(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """In place of `_apply`, which moves and casts. Programs would keep the old weights alive."""
        self.decoding.forget()
        return type(model)._apply(model, *args, **kwargs)

    def before(self, model: Any, args: tuple, inputs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        if torch.compiler.is_compiling():
            return None
        check_files(model)
        if len(self.plan.devices) > 1:
            args, inputs = moved((args, inputs), model.device)
        cache, shape = _cache_in(inputs), prefill.prompt_shape(inputs)
        if args or shape is None:
            return args, inputs
        batch, length = shape
        divisible = self.chunked and length > 1 and prefill.can_chunk(model, inputs, cache)
        if (
            cache is None and divisible and inputs.get("use_cache")
        ):  # as Phi-3 asks, to start afresh past its short context
            inputs = inputs | self.new_cache(model, max(length, self.plan.context))
            cache = _cache_in(inputs)
        settings = settings_of(cache)
        if settings is None or (settings.checked and not divisible):
            return args, inputs
        size = self._chunk_for(cache, batch, length, divisible)
        return args, prefill.feed_all_but_last(model, inputs, cache, length, size) if size < length else inputs

    def _chunk_for(self, cache: Any, batch: int, length: int, divisible: bool = True) -> int:
        settings, cached = settings_of(cache), cached_tokens(cache)
        assert settings
        size = self.room.chunk_for(batch, length, max(settings.tokens, cached + length), cached, divisible)
        settings.checked = True
        return size

    def before_encoder(self, _encoder: Any, _args: tuple, inputs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled() and (shape := prefill.prompt_shape(inputs)):
            self.room.chunk_for(shape[0], shape[1], shape[1], 0, divisible=False)

    def after(self, model: Any, _args: tuple, output: Any) -> None:
        logits = getattr(output, "logits", None)
        if isinstance(logits, Tensor) and not torch.compiler.is_compiling() and _has_values(logits):
            check_logits(logits, self.plan, model)


def _has_values(tensor: Tensor) -> bool:
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    traced = torch._subclasses.fake_tensor.is_fake(tensor) or torch.fx.experimental.proxy_tensor.get_proxy_mode()
    return not (tensor.is_meta or capturing or traced)


def attach(model: Any, footprint: Footprint, plan: Plan) -> None:
    runtime = model.lowvram_runtime = Runtime(footprint, plan)
    recycle_for(runtime)
    model.register_forward_pre_hook(runtime.before, with_kwargs=True)
    model.register_forward_hook(runtime.after)
    if model.can_generate():
        if any(unit.cached or unit.state for unit in footprint.units):
            model.generation_config.use_cache = True  # which a fine-tune's config often has off, left from training
        model._call_impl, model._apply = Bound(runtime.call, model), Bound(runtime.apply, model)
        model._prefill, model._get_logits_processor = Bound(runtime.prefill, model), Bound(runtime.processors, model)
        model._prepare_cache_for_generation = Bound(runtime.prepare_cache, model)
        if model.config.is_encoder_decoder:
            model.get_encoder().register_forward_pre_hook(runtime.before_encoder, with_kwargs=True)
            if not hasattr(model, "_reorder_cache"):
                model._reorder_cache = _reorder_decoder
