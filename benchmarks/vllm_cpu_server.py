"""The `vllm` command of the official wheel, on a machine with no GPU.

That wheel has vLLM's CPU platform and model runner, but not their compiled kernels. These few in
torch stand in, for greedy decoding of a model with full attention. The processes that vLLM spawns
import this file again, so they get them too.
"""

import itertools
import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The worker runs in the engine's process.
    "OMP_NUM_THREADS": "1",
}

import torch
from vllm.platforms.cpu import CpuArchEnum, CpuPlatform

# On x86, vLLM would pick the model runner that needs Triton.
CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)


def kernel(function):
    setattr(torch.ops._C, function.__name__, function)


def spans(requests, starts):
    """Each request of the batch, with the start and end of its tokens."""
    ends = itertools.pairwise(starts.tolist())
    return [(request, *span) for request, span in zip(requests.tolist(), ends, strict=False)]


@kernel
def init_cpu_memory_env(_nodes):
    pass


@kernel
def get_scheduler_metadata(*_):
    pass


@kernel
def prepare_prefill_inputs_cpu(input_ids, _next, requests, starts, tokens, prompt_lengths, done):
    for request, start, end in spans(requests, starts):
        if done[request] < prompt_lengths[request]:
            input_ids[start:end] = tokens[request, done[request] :][: end - start]


@kernel
def prepare_pos_seq_lens_cpu(requests, starts, done, positions, lengths):
    lengths.zero_()
    for row, (request, start, end) in enumerate(spans(requests, starts)):
        positions[start:end] = done[request] + torch.arange(end - start)
        lengths[row] = done[request] + end - start


@kernel
def combine_sampled_and_draft_tokens_cpu(
    input_ids, requests, last_sampled, starts, lengths, prompt_lengths, *_
):
    for row, (request, _, end) in enumerate(spans(requests, starts)):
        if lengths[row] > prompt_lengths[request]:
            input_ids[end - 1] = last_sampled[request].item()
    return starts[1 : len(requests) + 1].long() - 1


@kernel
def gather_block_table_cpu(tables, output, requests, counts, _rows):
    for row, request in enumerate(requests.tolist()):
        output[row, : counts[request]] = tables[request, : counts[request]]


@kernel
def compute_slot_mapping_cpu(tables, slots, requests, starts, positions, block_size, _on, padding):
    slots.fill_(padding)
    for request, start, end in spans(requests, starts):
        at = positions[start:end]
        slots[start:end] = tables[request, at // block_size] * block_size + at % block_size


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_):
    blocks, offsets = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[blocks, :, offsets] = keys
    value_cache[blocks, :, offsets] = values


@kernel
def cpu_attention_with_kv_cache(
    queries, key_cache, value_cache, output, starts, lengths, scale, _causal, _alibi, _window, *rest
):
    for row, start, end in spans(torch.arange(len(lengths)), starts):
        length = int(lengths[row])
        blocks = rest[0][row, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        query = queries[start:end].transpose(0, 1)[None]
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query, keys, values, visible, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@kernel
def post_update_cpu(
    requests, done, last_sampled, _bins, sampled, counts, _rejected, starts, tokens, lengths
):
    for row, (request, start, end) in enumerate(spans(requests, starts)):
        done[request] += end - start
        if counts[row]:
            last_sampled[request] = tokens[request, lengths[request]] = sampled[row, 0]
            lengths[request] += 1


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
