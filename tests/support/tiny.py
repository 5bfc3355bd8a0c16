"""Tiny random models of real architectures. No width is a multiple of 64, unless that is asked for."""

import torch
import transformers as t

VOCAB = 203
TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 120, "intermediate_size": 184, "num_hidden_layers": 2, "num_attention_heads": 4} | TOKENS
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 28, "max_position_embeddings": 512}
SLIDING = GROUPED | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
IMAGE_TOKEN = VOCAB - 1


def _causal(config):
    return t.AutoModelForCausalLM, config


ARCHITECTURES = {
    "llama": lambda: _causal(t.LlamaConfig(**GROUPED)),
    "llama-tied": lambda: _causal(t.LlamaConfig(**GROUPED, tie_word_embeddings=True)),
    "mistral": lambda: _causal(t.MistralConfig(**GROUPED, sliding_window=6)),
    "qwen2": lambda: _causal(t.Qwen2Config(**GROUPED)),
    "qwen3": lambda: _causal(t.Qwen3Config(**GROUPED)),
    "qwen3.5": lambda: _causal(
        t.Qwen3_5TextConfig(
            **GROUPED | {"head_dim": 40},
            layer_types=["linear_attention", "full_attention"],
            linear_key_head_dim=20,
            linear_value_head_dim=20,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
        )
    ),
    "gemma2": lambda: _causal(t.Gemma2Config(**SLIDING)),
    "gemma3": lambda: _causal(t.Gemma3TextConfig(**SLIDING)),
    "gemma4": lambda: _causal(
        t.Gemma4TextConfig(
            **SLIDING | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
            global_head_dim=40,
            vocab_size_per_layer_input=VOCAB,
            hidden_size_per_layer_input=44,
            num_kv_shared_layers=2,
        )
    ),
    "phi3": lambda: _causal(t.Phi3Config(**SIZES, num_key_value_heads=2)),
    "gpt2": lambda: _causal(t.GPT2Config(n_embd=120, n_layer=2, n_head=4, n_positions=512, **TOKENS)),
    "gpt-neox": lambda: _causal(t.GPTNeoXConfig(**SIZES | {"num_attention_heads": 3})),
    "falcon": lambda: _causal(t.FalconConfig(hidden_size=120, num_hidden_layers=2, num_attention_heads=4, **TOKENS)),
    "mixtral": lambda: _causal(t.MixtralConfig(**GROUPED, num_local_experts=4)),
    "qwen3-moe": lambda: _causal(
        t.Qwen3MoeConfig(**GROUPED, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=56)
    ),
    "gpt-oss": lambda: _causal(
        t.GptOssConfig(**SLIDING | {"max_position_embeddings": 131072}, num_local_experts=4, num_experts_per_tok=2)
    ),
    "deepseek-v3": lambda: _causal(
        t.DeepseekV3Config(
            **SIZES,
            num_key_value_heads=4,
            moe_intermediate_size=56,
            n_routed_experts=4,
            num_experts_per_tok=2,
            n_group=1,
            topk_group=1,
            first_k_dense_replace=1,
            q_lora_rank=56,
            kv_lora_rank=60,
            qk_rope_head_dim=12,
            qk_nope_head_dim=20,
            v_head_dim=24,
        )
    ),
    "t5": lambda: (
        t.AutoModelForSeq2SeqLM,
        t.T5Config(d_model=120, d_ff=184, d_kv=28, num_layers=2, num_heads=4, decoder_start_token_id=0, **TOKENS),
    ),
    "bert": lambda: (t.AutoModelForMaskedLM, t.BertConfig(**SIZES)),
    "llava": lambda: (
        t.AutoModelForImageTextToText,
        t.LlavaConfig(
            text_config=t.LlamaConfig(**GROUPED),
            image_token_id=IMAGE_TOKEN,
            vision_feature_select_strategy="full",
            vision_config=t.SiglipVisionConfig(
                hidden_size=108,
                intermediate_size=172,
                num_hidden_layers=2,
                num_attention_heads=4,
                image_size=16,
                patch_size=8,
            ),
        ),
    ),
}
WITH_EXPERTS = ("mixtral", "qwen3-moe", "gpt-oss", "deepseek-v3")


def _deepened(config, layers):
    if config.model_type == "llava":
        return type(config)(**config.to_dict() | {"text_config": _deepened(config.text_config, layers)})
    fields = config.to_dict() | {"num_hidden_layers": layers}
    fields |= {"num_layers": layers, "num_decoder_layers": layers} if config.is_encoder_decoder else {}
    if kinds := fields.get("layer_types"):
        fields["layer_types"] = (kinds * layers)[:layers]
    if config.model_type == "gemma4_text":  # which derives these from the fields that it was given
        fields = {name: value for name, value in fields.items() if name not in ("per_layer_config", "kv_sharing_modes")}
        fields |= {"global_head_dim": 40, "num_kv_shared_layers": 2}
    return type(config)(**fields)


def _aligned(config):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "head_dim": 32, "n_embd": 128}
    fields = config.to_dict()
    return type(config)(**fields | {key: size for key, size in sizes.items() if key in fields})


def build(name, layers=None, aligned=False):
    """Biases are drawn too: transformers starts them at zero, which would hide a kernel that dropped them."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        auto, config = ARCHITECTURES[name]()
        config = _aligned(config) if aligned else config
        model = auto.from_config(_deepened(config, layers) if layers else config).eval()
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.normal_(std=0.05)
            if aligned and "norm" in key:
                parameter.add_(0.3 * torch.randn_like(parameter))
            if name == "gemma4" and key.endswith("q_norm.weight"):  # its scores are unscaled, and else chaotic
                parameter.mul_(0.2)
        return model


def inputs(model, batch=2, length=11):
    generator = torch.Generator().manual_seed(2)
    ids = torch.randint(3, IMAGE_TOKEN, (batch, length), generator=generator)
    given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        given["decoder_input_ids"] = ids[:, :5]
    if model.config.model_type == "llava":
        ids[:, 1:5] = IMAGE_TOKEN
        given["pixel_values"] = torch.randn(batch, 3, 16, 16, generator=generator).to(model.dtype)
    return {key: value.to(model.device) for key, value in given.items()}


@torch.no_grad()
def logits(model, **sizes):
    return model(**inputs(model, **sizes)).logits.float().cpu()


def generate(model, **options):
    given = inputs(model)
    given.pop("decoder_input_ids", None)
    return model.generate(**given, **{"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False} | options).cpu()
