"""Decisions for vLLM's flags. Those of the engine are also keywords of `LLM` and `EngineArgs`."""

from samebit.policy.decisions import Decisions, OnlyKeys, ignored, refused
from samebit.policy.requests import GRAMMAR_BACKENDS

VLLM_VERSION = "0.36"  # whose options all have a decision

_KERNELS = "samebit chooses its own kernels, and compiles nothing at start-up."
_SCHEDULER = "samebit's scheduler takes only --max-num-seqs and --max-num-batched-tokens."
_CACHE = "samebit lays out and hashes its KV cache in one way."
_PARALLEL = "Only --tensor-parallel-size and --data-parallel-size spread the work."
_LAUNCH = "Start one server, and give it --ray-address to spread over machines."
_IMAGES = "samebit has one way to read images, and reads no audio or video."
_OBSERVING = "samebit reports through /metrics and its own log."
_PLUGINS = "samebit runs no plugins and no code of a model's own."
_GRAMMARS = "Structured output always uses llguidance, after any reasoning."
_ADAPTERS = "A batch can mix any number of adapters, each in its stored type."
_DRAFTS = "samebit tunes drafts by itself, and they never change an answer."

ENGINE: Decisions = {
    **refused(
        "Weights keep their stored type, and activations are float32.",
        dtype=("auto", "bfloat16", "float16", "half", "float32", "float"),
    ),
    **ignored("A model's own code is never run.", "trust_remote_code! code_revision model_impl"),
    **ignored("Prefill is always chunked.", "enable_chunked_prefill!"),
    **ignored("Usage always has these details.", "enable_prompt_tokens_details!"),
    **ignored(
        _KERNELS,
        """attention_backend attention_config compilation_config optimization_level kernel_config
        performance_mode cudagraph_capture_sizes+ max_cudagraph_capture_size ir_op_priority
        moe_backend linear_backend sparse_indexer_topk_backend enable_flashinfer_autotune!
        monokernel! gdn_prefill_backend kda_prefill_backend kda_decode_backend additional_config
        use_fp64_gumbel! allow_deprecated_quantization! mamba_config mamba_backend
        mamba_ssu_algorithm mamba_prefill_backend use_replayssm! replayssm_buffer_len
        engram_config""",
    ),
    **ignored(
        _SCHEDULER,
        """async_scheduling! async_scheduling_depth stream_interval max_num_scheduled_tokens
        long_prefill_token_threshold long_prefill_token_threshold_adaptive! max_num_active_seqs
        pp_microbatch_min_tokens scheduler_reserve_full_isl! prefill_schedule_interval watermark
        enable_prefill_hold! prefill_hold_ttft_weight prefill_hold_max_wait scheduler_cls
        cache_aware_admission_window cache_aware_admission_threshold renderer_num_workers""",
    ),
    **ignored("--max-queued-seqs limits the queue.", "max_num_queued_reqs max_num_queued_tokens"),
    **ignored(
        _CACHE,
        """prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit
        enable_extensible_kv_cache! disable_hybrid_kv_cache_manager! kv_sharing_fast_prefill!
        swa_bounded_replay! mamba_cache_dtype mamba_ssm_cache_dtype mamba_block_size
        enable_mamba_shared_prefix_checkpoint! enable_mamba_cache_stochastic_rounding!
        mamba_cache_philox_rounds""",
    ),
    **ignored("A model's sliding window always applies.", "disable_sliding_window!"),
    **ignored(
        "--swap-space and --kv-cache-dir add tiers to the prefix cache.",
        """kv_offloading_size kv_offloading_backend kv_transfer_config kv_events_config
        max_num_inflight_kv_loads max_async_kv_loads_per_step""",
    ),
    **ignored(
        "Weights stay on the device. --quantization makes them smaller.",
        """cpu_offload_gb cpu_offload_params+ offload_backend offload_group_size offload_params+
        offload_num_in_group offload_prefetch_step""",
    ),
    **ignored(
        _PARALLEL,
        """pipeline_parallel_size prefill_context_parallel_size decode_context_parallel_size
        dcp_comm_backend dcp_q_replicate! dcp_kv_cache_interleave_size cp_kv_cache_interleave_size
        enable_expert_parallel! enable_ep_weight_filter! enable_elastic_ep! elastic_ep_max_dp_size
        enable_eplb! eplb_config expert_placement_strategy all2all_backend all2all_timeout_seconds
        enable_hc_sp! enable_batch_sharded_sampling! enable_dbo! ubatch_size dbo_schedule
        dbo_decode_token_threshold dbo_prefill_token_threshold""",
    ),
    **ignored(
        "samebit places, connects and restarts its own ranks and replicas.",
        """master_addr master_port distributed_timeout_seconds cpu_distributed_timeout_seconds
        numa_bind! numa_bind_nodes+ numa_bind_cpus+ data_parallel_size_local data_parallel_address
        data_parallel_rpc_port data_parallel_coordinator_startup_timeout_seconds dp_sync_interval
        data_parallel_backend disable_nccl_for_dp_synchronization! disable_custom_all_reduce!
        enable_fault_tolerance! fault_tolerance_config watchdog_config""",
    ),
    **refused(
        _LAUNCH,
        """data_parallel_rank data_parallel_hybrid_lb! data_parallel_external_lb!
        data_parallel_multi_port_external_lb!""",
        nnodes=(1,),
        node_rank=(0,),
        data_parallel_start_rank=(0,),
    ),
    **refused("Choose GPUs with CUDA_VISIBLE_DEVICES.", "device_ids+"),
    **ignored(
        "samebit reads only the files that it needs, in its own way.",
        """safetensors_load_strategy safetensors_prefetch_num_threads ignore_patterns+
        safetensors_prefetch_block_size max_parallel_loading_workers model_loader_extra_config
        use_tqdm_on_load! release_weight_page_cache! pt_load_map_location model_share_config
        shuffle_safetensors_files!""",
    ),
    **refused(
        "Weights are read from Hugging Face's safetensors files, or from GGUF.",
        model_weights=("",),
        load_format=(
            *("auto", "hf", "safetensors", "gguf", "mistral", "fastsafetensors"),
            *("instanttensor", "runai_streamer"),
        ),
    ),
    **refused(
        "The config comes from config.json or from GGUF. --hf-overrides changes it.",
        "hf_config_path",
        config_format=("auto", "hf", "mistral"),
    ),
    **refused(
        "Prompts come from tokenizer.json and the chat template. Leave this out, and if the model "
        "lacks those, name a repository that has them with --tokenizer.",
        tokenizer_mode=("auto", "hf", "slow"),
    ),
    **refused(
        "Give --chat-template, --chat-template-content-format and --default-chat-template-kwargs.",
        "chat_template_config",
    ),
    **ignored("The tokenizer is always loaded.", "skip_tokenizer_init!"),
    **refused(
        "--quantization and --kv-cache-dtype apply to every layer.",
        "kv_cache_dtype_skip_layers+ quantization_config",
    ),
    **refused("samebit generates, embeds and scores text.", "diffusion_config mm_encoder_only!"),
    **refused(
        _PLUGINS,
        "logits_processors+ io_processor_plugin",
        reasoning_parser_plugin=("",),
        model_class_overrides=({},),
        worker_cls=("auto",),
        worker_extension_cls=("",),
    ),
    **refused(
        f"{_GRAMMARS} Give a parser with --reasoning-parser.",
        "reasoning_config",
        structured_outputs_config=(OnlyKeys(("backend", "disable_fallback")),),
    ),
    **refused("samebit does not watermark text.", "watermark_config"),
    **refused("List them as suppress_tokens in --override-generation-config.", "masked_token_ids+"),
    **refused(
        "Outputs hold only tokens, text and logprobs.",
        "enable_return_routed_experts! return_sampling_mask! aux_output_config",
    ),
    **ignored(
        "Sleeping and updating the weights need no setting, and nothing comes over NCCL.",
        """enable_sleep_mode! sleep_mode_backend sleep_mode_offload_cudagraph!
        sleep_preserve_parameter_names+ enable_cumem_allocator! enable_nccl_comm_suspend!
        checkpoint_prepare_on_startup! weight_transfer_config""",
    ),
    **ignored(
        _ADAPTERS,
        """max_loras lora_dtype fully_sharded_loras! lora_split_k_reduction specialize_active_lora!
        max_expert_lora_rank enable_lora_embedding_modules! enable_tower_connector_lora!
        enable_mixed_moe_lora_format! enable_moe_shared_loras! max_lora_cls_labels""",
    ),
    **refused("There is no video, and what is transparent is white.", media_io_kwargs=({}, "{}")),
    **refused("An adapter applies to every module that it has.", "lora_target_modules+"),
    **ignored(
        _IMAGES,
        """enable_mm_embeds! interleave_mm_strings! mm_processor_cache_type
        mm_processor_device mm_hasher_algorithm
        mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_encoder_tp_mode
        mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin
        mm_encoder_fp8_scale_save_every_wrap! skip_mm_profiling! video_pruning_rate
        video_pruning_method mm_tensor_ipc mm_ipc_gpu_memory_gb mm_device_do_normalize!
        enable_shm_tensor_arena! default_mm_loras disable_chunked_mm_input! encoder_cache_size
        ec_events_config ec_transfer_config ec_manager_config enable_mm_processor_stats!""",
    ),
    **ignored(
        _OBSERVING,
        """aggregate_engine_logging! show_hidden_metrics_for_version otlp_traces_endpoint
        collect_detailed_traces+ per_request_spec_decode_metrics kv_cache_metrics!
        kv_cache_metrics_sample custom_histogram_buckets cudagraph_metrics! enable_mfu_metrics!
        enable_layerwise_nvtx_tracing! enable_logging_iteration_details! jit_monitor_mode
        jit_monitor_verbose! profiler_config logging_config log_level ray_workers_use_nsight!
        fail_on_environ_validation!""",
    ),
    **ignored("`trace_decode_token_ids` always works.", "enable_trace_replay!"),
    **refused("Send token ids to /v1/completions.", "tokens_only!"),
    **ignored("Only `serve` uses it.", "served_model_name+ shutdown_timeout"),
}

# vLLM has dropped these, but published commands and scripts still have them.
RETIRED: Decisions = {
    **ignored(
        _KERNELS,
        """max_seq_len_to_capture max_context_len_to_capture cuda_graph_sizes+ disable_cascade_attn!
        override_attention_dtype override_neuron_config""",
    ),
    **ignored(
        _SCHEDULER,
        """num_scheduler_steps multi_step_stream_outputs! scheduler_delay_factor preemption_mode
        num_lookahead_slots max_num_partial_prefills max_long_partial_prefills max_paddings
        disable_async_output_proc! tokenizer_pool_size tokenizer_pool_type
        tokenizer_pool_extra_config""",
    ),
    **ignored(_CACHE, "use_v2_block_manager!"),
    **ignored(
        "FP8 scales come from each token's own values.",
        "calculate_kv_scales! quantization_param_path",
    ),
    **ignored(_PARALLEL, "worker_use_ray! engine_use_ray!"),
    **ignored("Reasoning follows from the template or --reasoning-parser.", "enable_reasoning!"),
    **refused(_GRAMMARS, guided_decoding_backend=GRAMMAR_BACKENDS),
    **ignored(_GRAMMARS, "guided_decoding_disable_fallback!"),
    **refused(
        "Give the schema an x-guidance layout, or additionalProperties: false.",
        """guided_decoding_disable_any_whitespace!
        guided_decoding_disable_additional_properties!""",
    ),
    **ignored(_ADAPTERS, "lora_extra_vocab_size enable_lora_bias!"),
    **refused("Use a LoRA adapter.", "enable_prompt_adapter!"),
    **refused("Use --rope-scaling.", "long_lora_scaling_factors"),
    **ignored(
        _DRAFTS,
        """speculative_draft_tensor_parallel_size speculative_max_model_len
        speculative_disable_by_batch_size speculative_disable_mqa_scorer!
        speculative_model_quantization spec_decoding_acceptance_method
        disable_logprobs_during_spec_decoding!""",
    ),
    **ignored(_IMAGES, "disable_mm_preprocessor_cache!"),
    **ignored(_PLUGINS, "logits_processor_pattern"),
}

SPECULATIVE_CONFIG: Decisions = ignored(
    _DRAFTS,
    """enforce_eager draft_tensor_parallel_size tensor_parallel_size quantization moe_backend
    draft_decode_context_parallel_size draft_enable_eplb attention_backend kv_cache_dtype
    max_model_len code_revision index_share_for_mtp_iteration draft_lm_head_quantization
    use_local_argmax_reduction parallel_drafting num_speculative_tokens_per_batch_size
    suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests custom_method
    suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor suffix_decoding_min_token_prob
    draft_load_config rejection_sample_method synthetic_acceptance_rates subfolder
    synthetic_acceptance_length enable_adaptive_verification prefill_skip_draft_verification
    prefill_context_kv_only draft_sample_method draft_temperature_scale dspark_draft_topk
    xpress_topc speculator_options fly_window_size fly_entropy_threshold fly_entropy_top_k
    disable_by_batch_size disable_padded_drafter_batch disable_logprobs disable_mqa_scorer
    acceptance_method speculative_token_tree""",
)
# Methods of drafting that samebit lacks. It drafts in its default way instead.
OTHER_DRAFTERS = (
    *("eagle", "eagle3", "medusa", "ngram_gpu", "dflash", "dfly", "dspark"),
    *("single_forward", "double_forward"),
)

# Of `serve`, `run-batch` and `verify`.
API: Decisions = {
    **ignored("/tokenizer_info is always served.", "enable_tokenizer_info_endpoint!"),
    **ignored(
        "A request that would use it is refused.",
        """trust_request_chat_template! trust_request_mm_kwargs! enable_prompt_token_ids!
        enable_scale_out! cohere_is_reasoning_model! cohere_format
        anthropic_disabled_thinking_effort""",
    ),
    **ignored(
        "samebit never logs the text of a request or a reply.",
        "max_log_len enable_log_outputs! enable_log_deltas! log_error_stack!",
    ),
    **ignored(
        _OBSERVING, "enable_per_request_metrics! enable_server_load_tracking! log_config_file"
    ),
    **ignored(
        "The server has its own limits and timeouts.", "max_tokenize_tokens sse_keep_alive_interval"
    ),
    **refused("Send the effort that the template knows.", reasoning_effort_map=({},)),
    **refused("Replies have the role assistant.", response_role=("assistant",)),
    **refused("Leave `tools` out of those requests.", "exclude_tools_when_tool_choice_none!"),
    **refused("Set `strict` on each tool.", tool_strict_level=("auto",)),
    **refused(_PLUGINS, "tool_server", tool_parser_plugin=("",)),
    **refused(
        "The fingerprint always identifies the model and its arithmetic.",
        "fingerprint_value",
        fingerprint_mode=("full", "hash"),
    ),
}

SERVE: Decisions = {
    **ignored(
        "One process serves HTTP.",
        """api_server_count disable_frontend_multiprocessing! data_parallel_supervisor_port
        dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s
        dp_supervisor_probe_failure_threshold endpoint_plugin_stop_timeout""",
    ),
    **ignored(
        "The server has its own limits and timeouts.",
        "h11_max_incomplete_event_size h11_max_header_count",
    ),
    **ignored("A reply's id is in its body.", "enable_request_id_headers!"),
    **ignored("The access log has every route, or none.", "disable_access_log_for_endpoints"),
    **ignored("/docs never needs a network.", "enable_offline_docs!"),
    **ignored("Restart the server to load a new certificate.", "enable_ssl_refresh!"),
    **ignored(_IMAGES, "mm_tensor_refs_config"),
    **ignored("A text gets one vector.", "enable_flash_late_interaction!"),
    **refused(_LAUNCH, "headless! headless_client_handshake_address"),
    **refused("samebit serves HTTP on --host and --port.", "uds grpc! grpc_port"),
    **refused(f"{_PLUGINS} Put a proxy in front of it.", "middleware"),
}

RUN_BATCH: Decisions = {
    **ignored("run-batch opens no port.", "enable_metrics! host port url"),
    **ignored("run-batch sizes its own queue, and stages nothing.", "max_inflight output_tmp_dir"),
}

CHAT: Decisions = ignored("`samebit bench` measures speed.", "stats!")

ALL: Decisions = {**ENGINE, **RETIRED, **API, **SERVE, **RUN_BATCH, **CHAT}

# A flag's other spellings.
SPELLINGS = {
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "data_parallel_size": "-dp",
    "pipeline_parallel_size": "-pp",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "nnodes": "-n",
    "node_rank": "-r",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_multi_port_external_lb": "-dpm",
    "enable_expert_parallel": "-ep",
    "speculative_config": "-sc",
    "diffusion_config": "-dc",
    "compilation_config": "-cc",
    "attention_config": "-ac",
    "optimization_level": "-O",
    "api_server_count": "-asc",
    "gpu_memory_utilization": "--device-memory-utilization",
}


def flag(name: str) -> str:
    """Returns the command-line flag of a setting."""
    return f"--{name.replace('_', '-')}"
