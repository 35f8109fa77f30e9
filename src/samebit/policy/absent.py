"""The routes, methods and classes of vLLM's that samebit lacks, and what to use instead."""

from collections.abc import Mapping


def _each(remedy: str, names: str) -> Mapping[str, str]:
    return dict.fromkeys(names.split(), remedy)


_POOLING = "samebit gives one vector for a text, or one score for a pair. Use `embed` or `score`."
_WEIGHTS = "Weights come from a folder, or through `load_weights`. See docs/guides/rl.md."
_PROFILING = "Read /metrics, or measure with `samebit bench`."
_BEAMS = "There is no beam search. Sample with `n`, and rank the choices by their logprobs."
_INTERNALS = "The engine's internals are private. Use `LLM`, or `AsyncLLM` to stream."

# Each also covers the paths below it.
ROUTES: Mapping[str, str] = {
    **_each(
        "Use /v1/chat/completions.",
        "/cohere/v2/chat /invocations /v1/decisions /v1/systemone /chat/completions",
    ),
    **_each("Use `previous_response_id`, or send the whole history.", "/v1/conversations"),
    **_each("Use /v1/completions.", "/generate /generative_scoring /completions"),
    **_each(
        "Use /tokenize and /detokenize.",
        """/v1/chat/completions/render /v1/chat/completions/derender /v1/completions/render
        /v1/completions/derender /inference/v1/render_fingerprint""",
    ),
    **_each(
        "Send the requests at once, or use `samebit run-batch`.",
        "/v1/chat/completions/batch /v1/batches /v1/messages/batches",
    ),
    **_each(
        "Use /v1/embeddings, /v1/rerank or /v1/score.",
        "/embeddings /embed /v2/embed /pooling /classify",
    ),
    **_each("samebit reads text and images, and writes text.", "/v1/audio"),
    **_each(
        _WEIGHTS,
        """/checkpoint /init_weight_transfer_engine /shutdown_weight_transfer_engine
        /start_weight_update /start_draft_weight_update /finish_weight_update
        /update_weight_version""",
    ),
    **_each(
        "Start the server with VLLM_SERVER_DEV_MODE=1.",
        """/sleep /wake_up /is_sleeping /pause /resume /is_paused /collective_rpc /update_weights
        /update_weights_from_disk /server_info /inference/v1/generate""",
    ),
    **_each("Use /pause and /resume.", "/pause_generation /continue_generation"),
    **_each(
        "Use /reset_prefix_cache.",
        "/release_kv_cache_memory /reset_mm_cache /reset_encoder_cache /flush_cache",
    ),
    **_each("Use /v1/load_lora_adapter.", "/load_lora_adapter"),
    **_each("Close a request's connection to abort it.", "/abort_requests"),
    **_each(_PROFILING, "/start_profile /stop_profile /load /kv_event_sources"),
    **_each("Use /health.", "/health_generate /v1/fault_tolerance"),
    **_each("Use /v1/models.", "/weight_info /weight_checker /get_world_size"),
    **_each(
        "Restart with another --data-parallel-size.", "/scale_elastic_ep /is_scaling_elastic_ep"
    ),
    **_each(
        "Start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=True.",
        "/v1/load_lora_adapter /v1/unload_lora_adapter",
    ),
}

# Of `LLM` and `AsyncLLM`.
METHODS: Mapping[str, str] = {
    **_each(_POOLING, "encode classify reward"),
    **_each(_BEAMS, "beam_search"),
    **_each(
        _WEIGHTS,
        """collective_rpc apply_model init_weight_transfer_engine update_weights
        start_weight_update finish_weight_update""",
    ),
    **_each("Only `AsyncLLM` pauses.", "pause_generation resume_generation is_paused"),
    **_each(
        "Use `reset_prefix_cache`.", "release_kv_cache_memory reset_mm_cache reset_encoder_cache"
    ),
    **_each(_PROFILING, "start_profile stop_profile get_metrics do_log_stats"),
    **_each("Give a `lora_request` with each call.", "add_lora remove_lora list_loras pin_lora"),
    **_each("Give `tokenizer=` when you make the engine.", "set_tokenizer"),
    **_each("Use `generate`.", "enqueue enqueue_chat wait_for_completion add_request"),
    **_each(
        _INTERNALS,
        """llm_engine engine model_config vllm_config get_model_config get_vllm_config
        get_model_inspection get_world_size""",
    ),
}

# Of the package itself.
CLASSES: Mapping[str, str] = {
    **_each(_INTERNALS, "LLMEngine"),
    **_each("docs/internals/adding-a-model.md shows how to add a family.", "ModelRegistry"),
    **_each("Give `ray_address=` when you make the engine.", "initialize_ray_cluster"),
    **_each(_BEAMS, "BeamSearchParams"),
    **_each(_POOLING, "PoolingOutput ClassificationOutput ClassificationRequestOutput"),
}

MODULES: Mapping[str, str] = {
    **_each("Give a config as a dict, or as keywords of `LLM`.", "config"),
    **_each("Use `get_tokenizer()` of an engine.", "transformers_utils tokenizers"),
    **_each("Open an image with Pillow, and give it in `multi_modal_data`.", "multimodal assets"),
    **_each("Use Python's `logging`.", "logger"),
    **_each(_INTERNALS, "model_executor platforms engine.llm_engine"),
}

COMMANDS: Mapping[str, str] = {
    **_each("Use `samebit chat`, or send a request to /v1/completions.", "complete"),
    **_each("The first lines that `samebit serve` logs describe the machine.", "collect-env"),
}


def no_attribute(module: str, name: str) -> Exception:
    """Returns the error for a module's `__getattr__`. An import hides an AttributeError's text."""
    if remedy := CLASSES.get(name):
        return ImportError(f"samebit has no {name}. {remedy}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")


def route_remedy(path: str) -> tuple[str, str] | None:
    """Returns the absent route that `path` is or lies below, with its remedy."""
    return next(
        ((r, remedy) for r, remedy in ROUTES.items() if f"{path}/".startswith(f"{r}/")), None
    )
