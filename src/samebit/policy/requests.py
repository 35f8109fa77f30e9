"""Decisions for the fields of requests, and for the arguments of Python's classes and methods."""

from samebit.policy.decisions import Decisions, ignored, refused

_TEXT_ONLY = "samebit reads text and images, and writes text."
_GRAMMARS = "Structured output always uses llguidance, with its own options."
GRAMMAR_BACKENDS = (
    *("auto", "guidance", "xgrammar", "outlines", "lm-format-enforcer"),
    *("guidance:no-fallback", "xgrammar:no-fallback"),
)
_ONE_BY_ONE = "Tokens are sent as they are made."

_SAMPLING: Decisions = {
    **refused(
        "There is no beam search. Sample with `n`, and rank the choices by their logprobs.",
        "use_beam_search! early_stopping!",
        length_penalty=(1,),
    ),
    **refused("Use `logit_bias`, `bad_words` or structured output.", logits_processors=([],)),
    **refused("Limit the whole reply with `max_tokens`.", thinking_token_budget=(-1,)),
    **refused("Use `repetition_penalty` or `stop`.", "repetition_detection"),
    **refused("Ask for top logprobs, or score a text with `prompt_logprobs`.", "logprob_token_ids"),
    **ignored("samebit does not watermark text.", "watermarking"),
    **ignored("Special tokens are decoded as they are.", "spaces_between_special_tokens"),
    **ignored("Outputs do not list experts.", "routed_experts_prompt_start"),
    **ignored(_ONE_BY_ONE, "stream_interval"),
}

SAMPLING_PARAMS: Decisions = {
    **_SAMPLING,
    **refused("samebit runs no plugins.", extra_args=({},)),
    **refused(
        "`prompt_logprobs` scores the whole prompt.",
        "prompt_logprob_token_ids",
        prompt_logprob_start=(0,),
    ),
    **refused("Logprobs are a list of dicts.", "flat_logprobs!"),
    **ignored("A cache hit gives the same bits as a miss.", "skip_reading_prefix_cache"),
    **ignored("The engine copies what it needs.", "skip_clone output_text_buffer_length"),
}

_LAYOUT = "Give the schema an x-guidance layout."
STRUCTURED_OUTPUTS: Decisions = {
    **refused(_GRAMMARS, backend=GRAMMAR_BACKENDS, disable_fallback=(True, False)),
    **refused(_LAYOUT, "whitespace_pattern disable_any_whitespace!"),
    **refused("Give the schema additionalProperties: false.", "disable_additional_properties!"),
    **refused("Use a grammar, or tools with `strict`.", "structural_tag"),
}

_MEDIA = refused("There is no video, and what is transparent is white.", media_io_kwargs=({},))
TEMPLATE: Decisions = {
    **_MEDIA,
    **refused(
        "Give the template at start-up, as --chat-template or `LLM(chat_template=...)`.",
        "chat_template",
    ),
}

# Of the methods of `LLM` and `AsyncLLM`.
METHODS: Decisions = {
    **TEMPLATE,
    **refused("Give it in each prompt, or to `chat`.", mm_processor_kwargs=({},)),
    **ignored(
        "samebit logs and routes requests by itself.",
        """trace_headers data_parallel_rank session_id kv_hints prompt_text usage_context
        stat_loggers start_engine_loop""",
    ),
    **ignored("Running requests keep their blocks.", "reset_running_requests reset_connector"),
    **refused("Reasoning is read from the prompt.", "reasoning_ended reasoning_parser_kwargs"),
    **refused("Use `SamplingParams(structured_outputs=...)`.", "guided_options_request"),
    **refused("Use a LoRA adapter.", "prompt_adapter_request"),
}

TOKENIZATION: Decisions = refused(
    "Use `truncate_prompt_tokens` and `truncation_side`.", "truncation! max_length padding!"
)

PROMPT: Decisions = {
    **_MEDIA,
    **ignored("An image is known by its pixels.", "multi_modal_uuids"),
    **refused("A decoder has one segment.", "token_type_ids"),
}

LORA_REQUEST: Decisions = {
    **ignored(
        "An adapter is known by its contents, and read again if they change.",
        "base_model_name load_inplace is_3d_lora_weight",
    ),
}

_GENERATION: Decisions = {
    **_SAMPLING,
    **ignored("Labels are not stored.", "user session_id"),
    **refused(_GRAMMARS, guided_decoding_backend=GRAMMAR_BACKENDS),
    **refused(_LAYOUT, "guided_whitespace_pattern"),
    **refused("Use a grammar, or tools with `strict`.", "structural_tag"),
    **refused("samebit runs no plugins.", vllm_xargs=({},)),
    **refused(
        "KV blocks stay in this server. Send it the whole request.",
        kv_transfer_params=({},),
        ec_transfer_params=({},),
    ),
    **refused("`system_fingerprint` identifies the weights.", "return_weight_versions!"),
    **refused("Use `echo` with `logprobs` in a completion.", "return_token_offsets!"),
    **ignored(_TEXT_ONLY, "mm_payload return_mm_kwargs"),
}

COMPLETION: Decisions = {
    **_GENERATION,
    **refused("Write the model's fill-in-the-middle tokens in the prompt.", suffix=("",)),
}

CHAT: Decisions = {
    **_GENERATION,
    **TEMPLATE,
    **ignored("Nothing is stored.", "store metadata safety_identifier"),
    **ignored(
        "Every prefix is cached for as long as there is room.",
        "prompt_cache_key prompt_cache_retention prompt_cache_options",
    ),
    **ignored("There is one tier of service.", "service_tier"),
    **ignored("The model is not told of it. Ask in the prompt.", "verbosity"),
    **ignored("Drafts come from --speculative-config.", "prediction"),
    **refused(_TEXT_ONLY, "audio", modalities=(["text"],)),
    **refused("The server runs no tools or checks of its own.", "web_search_options moderation"),
    **refused("Use `tools` and `tool_choice`.", functions=([],), function_call=("none", "auto")),
    **refused("Put the final message's text before the reply yourself.", "echo!"),
    **refused("Give `return_token_ids`, and send the ids to /detokenize.", "return_prompt_text!"),
}

# The routes below pass over a field that nobody defines, so each field of a chat is named here.
_CHAT_ONLY: Decisions = refused(
    "Use /v1/chat/completions.",
    """best_of logit_bias allowed_token_ids bad_words min_tokens stop stop_token_ids ignore_eos!
    include_stop_str_in_output! skip_special_tokens truncate_prompt_tokens truncation_side
    prompt_logprobs return_tokens_as_token_ids! response_format structured_outputs guided_json
    guided_regex guided_choice guided_grammar request_id add_generation_prompt
    continue_final_message! documents reasoning_effort max_completion_tokens logprobs!
    add_special_tokens! include_reasoning trace_decode_token_ids""",
    n=(1,),
)
_TRANSLATED: Decisions = {
    **_CHAT_ONLY,
    **refused("Use /v1/chat/completions.", mm_processor_kwargs=({},)),
    **_MEDIA,
    **ignored("A stream always reports its usage, and is not padded.", "stream_options"),
}

RESPONSES: Decisions = {
    **_TRANSLATED,
    **refused("Use `input` and `max_output_tokens`.", "messages max_tokens"),
    **refused("Stream the response, or use `samebit run-batch`.", "background! background_options"),
    **refused("Use `previous_response_id`, or send the whole history.", "conversation"),
    **refused("No prompts are stored. Use `instructions`.", "prompt"),
    **refused("Shorten the input yourself.", truncation=("disabled",), context_management=([],)),
    **ignored("It limits only hosted tools, which are not run.", "max_tool_calls"),
    **ignored("They choose among a hosted service's options.", "access_programs storage_routing"),
    **ignored("Labels are not stored.", "client_metadata safety_identifier"),
    **ignored(_TEXT_ONLY, "image"),
}

MESSAGES: Decisions = {
    **_TRANSLATED,
    **refused("Use `tool_choice.disable_parallel_tool_use`.", "parallel_tool_calls"),
    **refused("Use /v1/chat/completions.", "top_logprobs"),
    **refused("Use `output_config.format`.", "output_format"),
    **refused("Send the whole history, as short as you want it.", "compaction thread resumption"),
    **ignored("Hosted tools are not run.", "container mcp_servers"),
    **ignored("Every prefix is cached for as long as there is room.", "cache_control diagnostics"),
    **ignored("Labels are not stored.", "metadata user_profile_id workspace_id"),
    **ignored(
        "They choose among a hosted service's options.",
        """inference_geo speed billing_policy fallbacks fallback_credit_token
        server_timeout_minutes""",
    ),
}

GENERATE: Decisions = {
    **refused("Send images to /v1/chat/completions.", "features"),
    **refused("KV blocks stay in this server.", kv_transfer_params=({},)),
}

WEIGHT_UPDATE: Decisions = {
    **refused("Weights come from a folder, and not over NCCL. Give `weight_dir`.", "update_info"),
    **refused("Weights are read from safetensors.", load_format=("auto", "safetensors")),
    **refused("Call /pause first.", "keep_pause!"),
    **ignored(
        "An update is a new fingerprint, with empty caches.",
        "weight_version token_step flush_cache torch_empty_cache recapture_cuda_graph is_async",
    ),
}
COLLECTIVE_RPC: Decisions = {
    **refused("Give the folder as `weights_path` in `kwargs`.", args=([],)),
    **ignored("The call returns when the weights have been loaded.", "timeout"),
}
RELOAD_WEIGHTS: Decisions = refused(
    "Weights are read as a checkpoint.", is_checkpoint_format=(True,)
)

TOKENIZE: Decisions = {**TEMPLATE, **ignored("The prompt does not show it.", "response_format")}
STREAM_OPTIONS: Decisions = ignored("Chunks are not padded.", "include_obfuscation")

# Anyone may add keys to a message. These have a meaning in some API.
MESSAGE: Decisions = {
    **refused("Use `tool_calls`.", "function_call"),
    **refused("Give an image as an `image_url` part of `content`.", "images image image_url"),
    **refused(_TEXT_ONLY, "audio input_audio video_url file"),
    **refused("Use `continue_final_message`.", "prefix! partial!"),
}

_PER_TEXT = "A text gets one vector or one score."

POOLING_PARAMS: Decisions = {
    **refused(
        _PER_TEXT,
        "step_tag_id returned_token_ids late_interaction_params late_chunking_params extra_kwargs",
        task=("embed", "classify", "score"),
    ),
    **ignored("The prefix cache never changes a result.", "skip_reading_prefix_cache"),
    **ignored(
        "Outputs always have their token ids, and come whole.", "requires_token_ids output_kind"
    ),
    **refused("Use `use_activation`.", "normalize activation"),
}

_POOLING: Decisions = {
    **ignored("Only text is embedded or scored.", "mm_processor_kwargs media_io_kwargs"),
    **ignored("Labels are not stored.", "user"),
    **ignored("Texts are packed without padding.", "padding"),
    **refused("Use `use_activation`.", "normalize activation"),
}

EMBEDDING: Decisions = {
    **_POOLING,
    **refused(
        "Give the text as `input`.",
        """messages chat_template chat_template_kwargs add_generation_prompt!
        continue_final_message!""",
    ),
    **refused(
        "Vectors are little-endian float32.",
        embed_dtype=("float32",),
        endianness=("native", "little"),
    ),
}

SCORE: Decisions = {
    **_POOLING,
    **refused("Use `instruction`.", chat_template_kwargs=({},)),
    **refused("Use `max_tokens_per_doc`, or split the documents.", "max_chunks_per_doc"),
    **refused("Give each document as a text.", rank_fields=(["text"],)),
}
