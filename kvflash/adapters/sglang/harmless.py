"""SGLang's server arguments and environment variables that are left out of the keys.

Any other one counts, so a name that is missing here costs hits, and a name that is wrongly here
gives wrong answers. A setting belongs here if it changes a page no more than another batch size
does, which is by the order of sums. Kernels, precisions and layouts do not belong here.
"""

from kvflash.adapters.backend import Harmless

# These do change the KV. The keys have what they lead to in their place: the files' contents, the
# attention back ends that were chosen, the seed of dummy weights, and the rank's part of the model.
# The last three matter only at certain values, which `ServerIdentity` looks for.
_COVERED_OTHERWISE = """
    model_path revision download_dir tokenizer_path lora_paths uno_lora_path kt_weight_path
    speculative_draft_model_path speculative_draft_model_revision modelopt_checkpoint_restore_path
    attention_backend prefill_attention_backend decode_attention_backend random_seed tp_size
    ep_dispatch_algorithm disaggregation_transfer_backend disaggregation_mode
"""
# They act before there are tokens, which a page's hash covers, or after the logits.
_REQUESTS = """
    host port fastapi_root_path enable_http_worker_reuseport enable_http2 http2_* grpc_* ssl_*
    enable_ssl_refresh api_key admin_api_key sidecar sidecar_args served_model_name
    skip_server_warmup warmups checkpoint_prepare_on_startup enable_response_store file_storage_path
    tokenizer_mode tokenizer_backend tokenizer_worker_num detokenizer_worker_num skip_tokenizer_init
    enable_dynamic_batch_tokenizer dynamic_batch_tokenizer_* enable_tokenizer_batch_encode
    disable_tokenizer_batch_decode chat_template trust_request_chat_template hf_chat_template_name
    completion_template default_chat_template_kwargs inkling2_tool_call_author_name_mode
    reasoning_parser tool_call_parser tool_server strip_thinking_cache enable_strict_thinking
    allow_auto_truncate asr_max_buffer_seconds asr_max_concurrent_sessions enable_streaming_session
    stream_interval batch_notify_size stream_response_default_include_usage
    incremental_streaming_output enable_cache_report return_input_ids return_output_ids
    sampling_defaults preferred_sampling_params sampling_backend sampling_mask_max_tokens
    mlx_enable_sampling grammar_backend constrained_json_* enable_custom_logit_processor
    enable_watermark watermark_* enable_fp32_lm_head disable_normalize_embedding
    enable_return_hidden_states return_hidden_states_mode enable_return_routed_experts
    enable_return_indexer_topk enable_prefill_weight_versions mm_processor_worker_num
    mm_io_worker_num allowed_media_domains allow_private_media_hosts allowed_local_media_paths
    allow_local_media_files media_url_max_file_size_mb media_url_timeout mm_preprocess_cache_size_mb
    mm_feature_transport enable_broadcast_mm_inputs_process
"""
_SCHEDULING = """
    mem_fraction_static max_running_requests max_running_requests_cap max_queued_requests
    _max_running_requests_explicitly_set max_total_tokens chunked_prefill_size max_prefill_tokens
    prefill_max_requests prefill_decode_interval prefill_decode_interval_min_bs
    enable_dynamic_chunking enable_mixed_chunk disable_chunked_prefix_cache schedule_policy
    schedule_conservativeness shortest_prefill_aging_factor uniboost_gamma enable_uniboost_gamma_ada
    enable_priority_scheduling disable_priority_preemption default_priority_value
    abort_on_priority_when_disabled schedule_low_priority_values_first
    priority_scheduling_preemption_threshold retraction_policy disable_overlap_schedule
    num_continuous_decode_steps scheduler_recv_interval enable_prefill_delayer prefill_delayer_*
    min_free_slots_delay swa_full_tokens_ratio _swa_full_tokens_ratio_explicitly_set
    max_mamba_cache_size mamba_full_memory_ratio mamba_max_states_per_path mamba_track_interval
    mamba_radix_cache_strategy uses_mamba_radix_cache hybrid_cache_checkpoints_level
    enable_two_batch_overlap enable_single_batch_overlap tbo_token_distribution_threshold
    cuda_graph_* disable_cuda_graph disable_prefill_cuda_graph disable_decode_cuda_graph
    disable_cuda_graph_padding enable_cudagraph_gc torch_compile_max_bs
    triton_attention_num_kv_splits triton_attention_split_tile_size enable_lora_overlap_loading
    max_host_loras max_device_loras device_lora_eviction_policy max_lora_chunk_size
    lora_drain_wait_threshold speculative_num_steps speculative_eagle_topk
    speculative_num_draft_tokens speculative_accept_threshold_single
    speculative_accept_threshold_acc speculative_adaptive speculative_adaptive_config
    speculative_ngram_*
"""
# kvflash's own options are in `hicache_storage_backend_extra_config`. Its namespace counts apart.
_CACHING = """
    disable_radix_cache radix_eviction_policy radix_eviction_policy_config
    _radix_eviction_policy_explicitly_set enable_session_radix_cache enable_hierarchical_cache
    hicache_host_memory_mode hicache_host_memory_fraction hicache_ratio hicache_size
    hicache_write_policy hicache_io_backend hicache_storage_backend
    hicache_storage_backend_extra_config hicache_storage_prefetch_*
"""
# Where the model runs, and how its parts exchange values without quantizing them.
_PLACEMENT = """
    base_gpu_id gpu_id_step numa_node use_ray nnodes node_rank nccl_port dist_init_addr dist_timeout
    gated_launch_port dp_size attn_dp_size enable_dp_attention load_balance_method ep_size
    moe_dp_size moe_dense_tp_size pp_max_micro_batch_size pp_async_batch_depth
    enable_dp_attention_local_control_broadcast enable_dp_lm_head enable_tp_lm_head_all_to_all
    lm_head_vp_size enable_p2p_check enable_nccl_nvls enable_symm_mem enable_torch_symm_mem
    enable_mscclpp disable_custom_all_reduce pre_warm_nccl boundary_reduction
    speculative_boundary_reduction flashinfer_allreduce_fusion_backend
    enforce_disable_flashinfer_allreduce_fusion deepep_mode deepep_config mooncake_ib_device
    ep_num_redundant_experts init_expert_location enable_eplb eplb_*
    ep_join_mode ep_join_rank_offset
    disaggregation_bootstrap_port disaggregation_ib_device disaggregation_enable_kv_checksum
    disaggregation_max_top_logprobs_num disaggregation_decode_allocation_policy
    disaggregation_decode_first_token_stream disaggregation_decode_enable_radix_cache
    disaggregation_decode_radix_cache_prompt_only disaggregation_decode_enable_offload_kvcache
    disaggregation_decode_retraction_backup disaggregation_decode_extra_slots
    disaggregation_decode_polling_interval disaggregation_decode_host_receive_threshold
    num_reserved_decode_tokens enable_pd_role_switch optimistic_prefill_attempts
    decoupled_spec_bind_endpoint decoupled_spec_connect_endpoints decoupled_spec_rank encoder_urls
    encoder_register_urls encoder_bootstrap_port encoder_transfer_backend cpu_offload_gb
    offload_group_size offload_num_in_group offload_prefetch_step enable_memory_saver
    enable_weights_cpu_backup enable_draft_weights_cpu_backup weight_loader_disable_mmap
    weight_loader_prefetch_* weight_loader_drop_cache_after_load startup_weight_load_mode
    model_checksum delete_ckpt_after_loading modelopt_checkpoint_save_path modelopt_export_path
    remote_instance_weight_loader_* engine_info_bootstrap_port weight_cache_socket
    weight_cache_timeout
"""
_MONITORING = """
    log_* uvicorn_access_log_exclude_prefixes crash_dump_folder decode_log_interval
    enable_request_time_stats_logging enable_metrics enable_mfu_metrics
    enable_metrics_for_all_schedulers tokenizer_metrics_* extra_metric_labels
    bucket_time_to_first_token bucket_inter_token_latency bucket_e2e_request_latency
    prompt_tokens_buckets generation_tokens_buckets export_metrics_to_file
    export_metrics_to_file_dir stat_loggers enable_forward_pass_metrics forward_pass_metrics_*
    kv_events_config load_publish_endpoint load_snapshot_publish_interval enable_trace trace_modules
    otlp_* spec_trace_dir enable_layerwise_nvtx_marker enable_profile_cuda_graph
    expert_distribution_recorder_* expert_balancedness_report_mode watchdog_timeout
    soft_watchdog_timeout sleep_on_idle custom_sigquit_handler gc_threshold gc_freeze_on_idle_secs
    gc_warning_threshold_secs
"""
ARGUMENTS = Harmless(
    _COVERED_OTHERWISE + _REQUESTS + _SCHEDULING + _CACHING + _PLACEMENT + _MONITORING
)

# Each of these follows "SGLANG_". The groups are those of the arguments, in the same order.
_OWN_VARIABLES = """
    ADMIN_API_KEY ENABLE_REQUEST_DECOMPRESSION ENABLE_REQUEST_HEADER_OVERRIDES USAGE_HEADER_PREFIX
    TIMEOUT_KEEP_ALIVE UVICORN_WORKER_HEALTHCHECK_TIMEOUT ENABLE_HEALTH_ENDPOINT_GENERATION
    DIAG_BYPASS_HEALTH_GENERATE EXPOSE_OWN_ENV_VARS WARMUP_TIMEOUT GRPC_* OLLAMA_* EXA_*
    FORWARD_UNKNOWN_TOOLS TOOL_STRICT_LEVEL GRAMMAR_* MAX_THINK_TOKENS DEFAULT_THINKING
    *_REASONING_EFFORT MAX_NEW_TOKENS_LIMIT FORCE_STREAM_INTERVAL DETOKENIZER_MAX_STATES
    BATCH_TOKENIZER_OUTPUTS PARALLEL_PROMPT_ENCODE* REQUEST_STATE_WAIT_TIMEOUT REQ_WAITING_TIMEOUT
    REQ_RUNNING_TIMEOUT MAX_BATCH_REQS_PER_HTTP_REQ RETURN_ORIGINAL_LOGPROB SANITIZE_NAN_LOGITS
    ENABLE_LOGPROB_CHUNK LOGPROB_CHUNK_SIZE ENABLE_FAST_INPUT_LOGPROBS SYNC_TOKEN_IDS_ACROSS_TP
    SPEC_TP_SYNC IO_WORKERS CPU_WORKERS VLM_CACHE_SIZE_MB VLM_HOST_CACHE_SIZE_MB MM_BUFFER_SIZE_MB
    MM_FEATURE_CACHE_MB MM_LOAD_MAX_RETRIES

    INIT_NEW_TOKEN_RATIO MIN_NEW_TOKEN_RATIO_FACTOR NEW_TOKEN_RATIO_DECAY_STEPS RETRACT_DECODE_STEPS
    CLIP_MAX_NEW_TOKENS_ESTIMATION DYNAMIC_CHUNKING_SMOOTH_FACTOR PREFILL_DELAYER_*
    SCHEDULER_RECV_SKIPPER_* SCHEDULER_MAX_RECV_PER_POLL SCHEDULER_SKIP_ALL_GATHER
    EMPTY_CACHE_INTERVAL CHUNKED_PREFIX_CACHE_THRESHOLD MAX_KV_CHUNK_CAPACITY
    FLASHINFER_WORKSPACE_SIZE TRTLLM_MLA_WORKSPACE_MB *_NUM_MAX_DISPATCH_TOKENS_PER_RANK
    SYMM_MEM_PREALLOC_GB_SIZE MEMORY_SAVER_CUDA_GRAPH ENABLE_CUDA_GRAPH_DEDUP EAGER_INPUT_NO_COPY

    HICACHE_FILE_BACKEND_* HICACHE_NIXL_* HICACHE_*_CONFIG_PATH HICACHE_HOST_HUGEPAGE*
    HICACHE_HOST_NUMA_NODE HICACHE_HOST_PREFAULT HICACHE_HOST_REGISTER_CHUNK_GB
    HICACHE_HOST_PARALLEL_ALLOC_THREADS HICACHE_LOAD_BLOCK_QUOTA HICACHE_DECODE_OFFLOAD_STRIDE
    HICACHE_MAMBA_HOST_RATIO HUGEPAGE_SIZE HUGEPAGE_MODE SWA_EVICTION_INTERVAL

    RUN_ID DP_RANK DP_SIZE HOST_IP LOCAL_IP_NIC BACKUP_PORT_BASE WAIT_PORT_TIMEOUT ZMQ_*
    USE_PICKLE_IPC USE_MESSAGE_QUEUE_BROADCASTER DISTRIBUTED_INIT_METHOD_OVERRIDE NCCL_SO_PATH
    IS_FIRST_RANK_ON_NODE RAY_BUNDLE_INDICES ONE_VISIBLE_DEVICE_PER_PROCESS SKIP_P2P_CHECK
    BLOCK_NONZERO_RANK_CHILDREN SET_CPU_AFFINITY CPU_OMP_THREADS_BIND DISABLE_THP NUMA_BIND_V2
    AUTO_NUMA_BIND DISAGGREGATION_*_TIMEOUT DISAGGREGATION_BOOTSTRAP_* DISAGGREGATION_HEARTBEAT_*
    DISAGGREGATION_NIXL_BACKEND DISAGGREGATION_NIXL_BACKEND_PARAMS DISAGGREGATION_ZMQ_*
    DISAGGREGATION_THREAD_POOL_SIZE DISAGGREGATION_QUEUE_SIZE DISAGG_PREFILL_POLL_*
    DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE
    DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX DISAGG_STAGING_BUFFER DISAGG_STAGING_POOL_SIZE_MB
    FAILED_SESSION_* ENABLE_FAILED_SESSION_PROBE MOONCAKE_CUSTOM_MEM_POOL MOONCAKE_SEND_AUX_TCP
    MOONCAKE_TRANSFER_ENGINE MOONCAKE_MAX_TRANSFER_BATCH_INDICES ENCODER_*_TIMEOUT
    ENCODER_BOOTSTRAP_* ZBAL_BOOTSTRAP_URL CACHE_DIR *_CACHE_DIR JIT_CACHE_* JIT_DEEPGEMM_PRECOMPILE
    JIT_DEEPGEMM_FAST_WARMUP HF_CACHE_READ_ONLY PREFETCH_BLOCK_SIZE_MB
    ENABLE_WEIGHT_PAGE_CACHE_PREFETCH WAIT_WEIGHTS_READY_TIMEOUT WEIGHT_CACHE_*_TEMPLATE
    SKIP_SGL_KERNEL_VERSION_CHECK

    LOG_* LOGGING_CONFIG_PATH JIT_LOG_* KERNEL_API_LOG* TRACE_* OTLP_* PROFILE_* TORCH_PROFILER_DIR
    ENABLE_NVTX_* ENABLE_METRICS_* ENABLE_REQUEST_TRACE_LEVEL RECORD_STEP_TIME BUCKET_*_DURATION
    CACHE_HIT_RATE_WINDOW_SECONDS EXPERT_DISTRIBUTION_RECORDER_DIR EPLB_HEATMAP_COLLECTION_INTERVAL
    CUDA_COREDUMP* PYSPY_DUMP_BEFORE_CRASH CRASH_ON_* FORCE_SHUTDOWN KILLPG_ON_SCHEDULER_EXCEPTION
    DETECT_SLOW_RANK ENABLE_TP_MEMORY_INBALANCE_CHECK ENABLE_STRICT_MEM_CHECK_*
    ENABLE_TREE_CACHE_SANITY_CHECK ENABLE_RUNNING_REQS_CHECK ENABLE_NAN_LOGITS_CHECK
    ENABLE_ASYNC_ASSERT ENABLE_RANK_CONSENSUS_CHECKER INVARIANT_CHECK
"""
_OTHER_VARIABLES = """
    DISABLE_OPENAPI_DOC EXA_API_KEY HF_HUB_DISABLE_XET MOONCAKE_* ASCEND_NPU_PHY_ID
    ENABLE_ASCEND_TRANSFER_WITH_MOONCAKE FLASHINFER_LOG* FLASHINFER_*_DIR FLASHINFER_WORKSPACE_BASE
    AITER_LOG_* AITER_JIT_DIR
"""
VARIABLES = Harmless(
    _OTHER_VARIABLES + " ".join(f"SGLANG_{name}" for name in _OWN_VARIABLES.split())
)
