"""What does not change the KV that vLLM computes, beyond the order in which it rounds.

All else counts as a part of the engine's identity, so add to these lists only what you have
checked in vLLM's source.
"""

from kvflash.adapters.backend import Harmless

# What a model's settings say of its place, its tokenizer and its output. Its files are read apart,
# and a chunk's name covers the tokens. These hold for a draft model too.
_MODEL = """
    model model_weights hf_config_path hf_token hf_overrides served_model_name revision seed
    tokenizer* skip_tokenizer_init io_processor_plugin renderer_num_workers original_max_model_len
    allowed_local_media_path allowed_media_domains allow_deprecated_quantization enforce_eager
    return_sampling_mask max_logprobs logprobs_mode use_fp64_gumbel enable_trace_replay
    generation_config override_generation_config masked_token_ids logits_processors
    enable_sleep_mode sleep_* enable_nccl_comm_suspend enable_cumem_allocator
    checkpoint_prepare_on_startup
    multimodal_config.mm_processor_cache_* multimodal_config.mm_shm_cache_*
    multimodal_config.skip_mm_profiling multimodal_config.mm_tensor_ipc
    multimodal_config.mm_ipc_gpu_memory_gb multimodal_config.mm_encoder_tp_mode
"""

# The sizes of tensor, pipeline and context parallelism count through the layout of a chunk, which
# is free of them in some cases.
_PARALLEL = """
    tensor_parallel_size pipeline_parallel_size prefill_context_parallel_size
    decode_context_parallel_size world_size rank *data_parallel_* dp_sync_interval
    master_addr master_port node_rank nnodes _coord_store_port _api_process_* *numa_bind*
    assigned_physical_gpu_ids *_timeout_seconds distributed_executor_backend ray_* placement_group
    max_parallel_loading_workers disable_custom_all_reduce disable_nccl_for_dp_synchronization
    enable_shm_tensor_arena enable_batch_sharded_sampling enable_dbo ubatch_size dbo_*
    enable_eplb eplb_config enable_elastic_ep elastic_ep_max_dp_size *fault_tolerance*
    worker_extension_cls _allow_auto_resolve_cp_interleave_size
"""

_CACHE = """
    gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks* num_cpu_blocks
    kv_cache_size_tokens kv_cache_max_concurrency *extensible_kv_cache* kv_offloading_*
    user_specified_block_size _block_size_resolved prefix_cache_retention_interval
    enable_mamba_shared_prefix_checkpoint
"""

_LOAD = """
    download_dir safetensors_* shuffle_safetensors_files use_tqdm_on_load device
    release_weight_page_cache pt_load_map_location
"""


def _under(part: str, names: str) -> str:
    return "".join(f" {part}.{name} " for name in names.split())


SETTINGS = Harmless(
    # Whole parts: batching, compilation, where weights are kept, sampling, reports and transfers.
    # `quant_config` is made from the model's settings and files, which count.
    """
    scheduler_config compilation_config optimization_level performance_mode offload_config
    engram_config structured_outputs_config reasoning_config watermark_config aux_output_config
    observability_config logging_config profiler_config watchdog_config instance_id shutdown_timeout
    kv_transfer_config kv_events_config ec_events_config ec_manager_config weight_transfer_config
    model_share_config quant_config device_config.device
    """
    + _under("*model_config", _MODEL)
    + _under("*parallel_config", _PARALLEL)
    + _under("cache_config", _CACHE)
    + _under("*load_config", _LOAD)
    + _under("lora_config", "max_loras max_cpu_loras specialize_active_lora")
    + _under("kernel_config", "ir_op_priority enable_*_autotune enable_*_warmup")
    + _under("attention_config", "*_for_cuda_graph")
    + _under("speculative_config", "model revision enforce_eager target_model_config")
    + _under("ec_transfer_config", "engine_id ec_ip ec_port ec_buffer_size")
)

VARIABLES = Harmless(
    # Logs, traces and reports.
    """
    VLLM_LOGGING_* VLLM_CONFIGURE_LOGGING VLLM_LOG_* VLLM_*_LOG_LEVEL VLLM_DISABLE_LOG_LOGO
    VLLM_DEBUG_* VLLM_*_DEBUG VLLM_TRACE_FUNCTION VLLM_*_FOR_PROFILING VLLM_USAGE_*
    VLLM_NO_USAGE_STATS VLLM_DO_NOT_TRACK VLLM_COMPUTE_NANS_IN_LOGITS VLLM_RAISE_ON_LOGIT_NANS
    VLLM_PROCESS_NAME_PREFIX VLLM_RINGBUFFER_WARNING_INTERVAL VLLM_GPU_SYNC_CHECK
    VLLM_BUILD_* VLLM_IMAGE_TAG VLLM_DOCKER_BUILD_CONTEXT VLLM_SKIP_*VERSION_SUFFIX
    """
    # Addresses, processes and their messages.
    """
    VLLM_HOST_IP VLLM_LOOPBACK_IP VLLM_RPC_BASE_PATH VLLM_DP_* VLLM_DIST_IDENT VLLM_RAY_*
    VLLM_*_SIDE_CHANNEL_* VLLM_P2P_* VLLM_MOONCAKE_* VLLM_*TIMEOUT* VLLM_ELASTIC_EP_*
    VLLM_WORKER_MULTIPROC_METHOD VLLM_ENABLE_V1_MULTIPROCESSING VLLM_KEEP_ALIVE_ON_ENGINE_DEATH
    VLLM_MQ_MAX_CHUNK_BYTES_MB VLLM_MSGPACK_ZERO_COPY_THRESHOLD VLLM_V1_OUTPUT_PROC_CHUNK_SIZE
    VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME VLLM_ALLOW_INSECURE_SERIALIZATION VLLM_SKIP_P2P_CHECK
    VLLM_NCCL_* VLLM_*NIC_* VLLM_KV_EVENTS_* VLLM_KV_OFFLOAD_MAX_BATCH_DESCRIPTORS
    VLLM_CPU_OMP_THREADS_BIND VLLM_CPU_NUM_OF_RESERVED_CPU VLLM_CPU_KVCACHE_SPACE
    """
    # The HTTP front end, which only makes tokens, and sampling.
    """
    VLLM_API_KEY VLLM_HTTP_* VLLM_SERVER_DEV_MODE VLLM_*RUST_FRONTEND* VLLM_ENABLE_COHERE_API
    VLLM_ENABLE_RESPONSES_API_STORE VLLM_SKIP_MODEL_NAME_VALIDATION VLLM_ALLOW_LONG_MAX_MODEL_LEN
    VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_LORA_RESOLVER_* VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
    VLLM_CHAT_TEMPLATE_* VLLM_TOOL_* VLLM_ENFORCE_STRICT_TOOL_CALLING VLLM_GPT_OSS_*
    VLLM_SYSTEM_START_DATE VLLM_USE_FASTOKENS VLLM_MAX_STOP_* VLLM_MAX_*BAD_WORDS*
    VLLM_MAX_N_SEQUENCES VLLM_MAX_COMPLETION_PROMPTS VLLM_MAX_TOKENIZE_TOKENS VLLM_MAX_MEDIA_*
    VLLM_MEDIA_CACHE* VLLM_MEDIA_FETCH_MAX_RETRIES VLLM_MEDIA_LOADING_THREAD_COUNT
    VLLM_MEDIA_URL_ALLOW_REDIRECTS VLLM_XGRAMMAR_CACHE_MB VLLM_V1_USE_OUTLINES_CACHE
    VLLM_USE_FLASHINFER_SAMPLER
    """
    # Caches on disk, compilation and warm-up.
    """
    VLLM_CACHE_ROOT VLLM_CONFIG_ROOT VLLM_ASSETS_CACHE* VLLM_*_CACHE_DIR VLLM_TUNED_CONFIG_FOLDER
    VLLM_*COMPILE* VLLM_FORCE_AOT_LOAD VLLM_USE_MEGA_AOT_ARTIFACT VLLM_*WARMUP* VLLM_*CUDAGRAPH*
    VLLM_ENABLE_STARTUP_PLAN VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE VLLM_FASTSAFETENSORS_QUEUE_SIZE
    """
)

# Calls to the workers that leave the weights and the LoRA adapters as they are. A deep sleep
# discards the weights, but resets the prefix cache first, after which they are checked.
CALLS = Harmless(
    """
    execute_model sample_tokens take_draft_token_ids execute_dummy_batch probe_forward check_health
    synchronize_device profile shutdown sleep wake_up discard set_kv_cache_reclaimable
    checkpoint_prepare checkpoint_restore reset_mm_cache reset_encoder_cache flush_aux_output
    release_late_interaction_query_cache get_kv_connector_handshake_metadata get_supported_tasks
    get_encoder_timing_stats get_model_inspection compute_weight_checksums save_sharded_state
    has_incomplete_weight_update supports_draft_weight_updates *_weight_transfer_engine
    list_loras pin_lora
    """
)
