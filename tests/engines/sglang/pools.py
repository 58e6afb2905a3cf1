"""Small models' pools, of SGLang's own classes. Each gives a device pool and named host pools.

SGLang's assembler would pin the host pools, which takes CUDA.
"""

import torch
from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool, LogicalHostPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import get_mha_host_pool_cls
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.runtime_context import get_memory, get_schedule

HOST_PAGES = 160


def _device(kind, dtype=torch.bfloat16, **shape):
    page = get_schedule().page_size
    return kind(
        page, page, dtype=dtype, layer_num=2, device="cpu", enable_memory_saver=False, **shape
    )


def _host(kind, device, pages=HOST_PAGES, **extra):
    return kind(
        device.get_device_pool_infos()[0].buffer_info,
        pages,
        0,
        device.page_size,
        get_memory().hicache_mem_layout,
        pin_memory=False,
        device_capacity_tokens=device.size,
        start_layer=device.start_layer,
        end_layer=device.end_layer,
        **extra,
    )


def mha(pages=HOST_PAGES, **changes):
    device = _device(MHATokenToKVPool, **{"head_num": 2, "head_dim": 16, **changes})
    kind = get_mha_host_pool_cls(device.get_device_pool_infos()[0].buffer_info)
    return device, {"kv": _host(kind, device, pages)}


def mla():
    device = _device(MLATokenToKVPool, kv_lora_rank=32, qk_rope_head_dim=8)
    return device, {"kv": _host(MLATokenToKVPoolHost, device, target_layer_num=2)}


def sliding_window():
    device, hosts = mha()
    return device, {**hosts, "swa": mha()[1]["kv"]}


def mamba(attention=mha, side_state=False):
    device, hosts = attention()
    state = MambaStateBufferInfo(
        temporal=torch.zeros(2, 4, 3, 8, 8),
        conv=(torch.zeros(2, 4, 24, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.zeros(4, 5),) if side_state else (),
    )
    states = MambaPoolHost(state, 4, 0, device_capacity=4, pin_memory=False, layout="page_first")
    return device, {**hosts, "mamba": states}


def sparse_attention():
    shape = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "kv_cache_dim": 40, "index_head_dim": 128}
    device = _device(DSATokenToKVPool, **shape)
    latent = _host(MLATokenToKVPoolHost, device, target_layer_num=2)
    index = DSAIndexerPoolHost(
        device.get_device_pool_infos()[1].buffer_info,
        layer_mapping={0: 0, 1: 1},
        target_device_layer_num=2,
        num_host_pages=latent.page_num,
        transfer_page_size=latent.page_size,
        layout=latent.layout,
        buffer_device="cpu",
        dtype=device.store_dtype,
        pin_memory=False,
    )
    return device, {"kv": latent, "indexer": index}


def compressed():
    """The host pools of DeepSeek V4, whose main pool has no bytes."""
    page, layout = get_schedule().page_size, get_memory().hicache_mem_layout
    layers = [torch.zeros(2, 584, dtype=torch.uint8) for _ in range(2)]
    rows = DeepSeekV4PagedHostPool("c4", layers, 584, HOST_PAGES, page, layout, pin_memory=False)
    return mla()[0], {
        "kv": LogicalHostPool(HOST_PAGES * page, page, layout),
        "deepseek_v4_c4": rows,
    }
