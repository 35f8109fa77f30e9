"""Tiny configs of the families that have ops beyond Llama's, as changes to `BASE`."""

EXPERTS = {"num_experts_per_tok": 3, "intermediate_size": 41}
GRANITE = {
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.625,
    "logits_scaling": 1.5,
    "head_dim": 12,
    "tie_word_embeddings": True,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.25, 1.5, 2.0],
    "long_factor": [1.5, 3.0, 4.0, 8.0],
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 22,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 23,
    "global_head_dim": 24,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 301,
    "hidden_size_per_layer_input": 10,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 19,
}
LATER_FAMILIES = {
    "qwen3_moe": {
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 41,
        "mlp_only_layers": [1],
    },
    "mixtral": EXPERTS | {"num_local_experts": 5, "sliding_window": 37},
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS | {"num_local_experts": 7},
    "phi3": {
        "head_dim": 12,
        "partial_rotary_factor": 0.7,
        "original_max_position_embeddings": 64,
        "rope_scaling": LONG_ROPE,
        "pad_token_id": None,
    },
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5
    | {
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 41,
        "shared_expert_intermediate_size": 37,
    },
    "gemma3_text": {
        "sliding_window": 23,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 64,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        "tie_word_embeddings": True,
    },
    "gemma4_text": GEMMA4,
    "gpt_oss": EXPERTS | {"num_local_experts": 7, "sliding_window": 23},
}
