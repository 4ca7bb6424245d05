"""The configs of the tests' tiny models. Only sizes are shrunk: each keeps its checkpoint's traits, layer by layer."""

VOCABULARY = 600
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "initializer_range": 0.15,
}

_MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 8,
    "global_head_dim": 16,
    "num_hidden_layers": 4,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 0,
}
_GEMMA4_31B = _GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_LINEAR = {
    "head_dim": 16,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_QWEN3_5 = _LINEAR | {"rope_parameters": _MROPE | {"mrope_interleaved": True}}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_GRANITE = {
    "logits_scaling": 8.0,
    "residual_multiplier": 0.22,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.125,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 256.0, "original_max_position_embeddings": 16}

LANGUAGE_MODELS = {
    "llama": {},
    "llama4_text": {  # Maverick's alternation of dense layers and experts, with Scout's norm of queries and keys
        "head_dim": 8,
        "num_hidden_layers": 4,
        "no_rope_layers": [1, 0, 1, 0],
        "attention_chunk_size": 20,
        "floor_scale": 8,
        "interleave_moe_layer_step": 2,
        "intermediate_size_mlp": 64,
        "num_local_experts": 2,
    },
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0, **_MIXED},
    "gemma3_text": {"head_dim": 16, **_MIXED},
    "gemma4_text": _GEMMA4 | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8},  # E4B
    "gemma4_31b": _GEMMA4_31B,
    "gemma4_26b": _GEMMA4_31B
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "glm4": {"head_dim": 8},
    "glm4_moe": {
        "head_dim": 16,
        "attention_bias": True,
        "use_qk_norm": True,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "routed_scaling_factor": 2.5,
    },
    "gpt2": {"num_key_value_heads": 4},
    "gpt_neox": {"num_key_value_heads": 4},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1, **_MIXED},
    "granite": _GRANITE,
    "mistral": {"sliding_window": 20},
    "ministral3": {"head_dim": 8, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1}},
    "mixtral": {"sliding_window": 20, "num_local_experts": 2},
    "olmo2": {},
    "olmo3": _MIXED,
    "phi3": {"sliding_window": 20},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 20, "num_experts": 2, "num_experts_per_tok": 1},
    "smollm3": {"use_sliding_window": True, **_MIXED},
}
PACKABLE = list(LANGUAGE_MODELS)  # those that get the whole tree
LANGUAGE_MODELS |= {
    # Hybrids.
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _QWEN_EXPERTS,
    "qwen3_next": _LINEAR | _QWEN_EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "granitemoehybrid": _GRANITE
    | {
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 0,
        "shared_intermediate_size": 48,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
    },
    # These get no mask of ours.
    "bloom": {},
    "gpt_neo": {"attention_types": [[["global", "local", "local"], 1]], "window_size": 20, "num_layers": 3},
    "biogpt": {},  # which TransformerLens lacks
}

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
_PATCHES = _VISION | {"image_size": 28, "patch_size": 14}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 4, "num_heads": 2, "out_hidden_size": 32}
# With a vision tower, as the checkpoints are published. `text` names the language model.
MULTIMODAL = {
    "gemma3": {"text": "gemma3_text", "vision_config": _PATCHES, "mm_tokens_per_image": 4},
    "gemma4": {
        "text": "gemma4_text",
        "vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8},
        "audio_config": None,
    },
    "llama4": {
        "text": "llama4_text",
        "vision_config": _PATCHES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
    "llava": {"text": "llama", "vision_config": _PATCHES},
    "mistral3": {"text": "mistral", "vision_config": _PATCHES | {"head_dim": 8}},
    "qwen3_5": {"text": "qwen3_5_text", "vision_config": _QWEN_VISION},
    "qwen3_5_moe": {"text": "qwen3_5_moe_text", "vision_config": _QWEN_VISION},
    "idefics3": {"text": "llama", "vision_config": _PATCHES},  # one that planlens has never heard of
}
SHAPES = LANGUAGE_MODELS | MULTIMODAL


def settings_of(shape):
    """The arguments of `AutoConfig.for_model`."""
    if shape in LANGUAGE_MODELS:
        return {"model_type": shape} | SIZES | LANGUAGE_MODELS[shape]
    settings = {"model_type": shape, "initializer_range": SIZES["initializer_range"]} | MULTIMODAL[shape]
    return {"text_config": settings_of(settings.pop("text"))} | settings
