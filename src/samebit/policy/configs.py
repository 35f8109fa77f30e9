"""Decisions for the keys of config.json that a family's config class does not have.

Anyone may add keys to that file, so a key without a decision changes nothing.
"""

from samebit.policy.decisions import Decision, Decisions, ignored, refused

# transformers or vLLM reads these in a config of any family.
CONFIG: Decisions = {
    **refused(
        "This family has no such attention.",
        """sliding_window layer_types attention_chunk_size dual_chunk_attention_config
        kv_sharing_modes llama_4_scaling""",
        num_kv_shared_layers=(0,),
    ),
    **refused(
        "This family is a plain decoder whose layers are alike.",
        "is_encoder_decoder! add_cross_attention!",
        pruned_heads=({},),
        per_layer_config=({},),
        logit_scale=(1,),
    ),
    **refused("Weights are read from model.safetensors or its index.", "transformers_weights"),
    **refused("Use a GGUF, GPTQ, AWQ or FP8 checkpoint, and not one for MLX.", "quantization"),
}

# Only programs add keys to a GGUF's architecture, so one that samebit lacks probably matters.
GGUF_KEY = Decision("llama.cpp may read it.", ())

# Of --override-generation-config.
GENERATION: Decisions = {
    **ignored(
        "No token is chosen by it.",
        "early_stopping length_penalty diversity_penalty output_scores return_dict_in_generate",
    ),
    **refused("Use --max-model-len, or max_new_tokens.", "max_length"),
    **refused("Use --default-chat-template-kwargs.", "enable_thinking"),
    **refused("Use eos_token_id.", "stop_token_ids"),
    **refused("Send it with each request.", "bad_words logit_bias seed n"),
}
